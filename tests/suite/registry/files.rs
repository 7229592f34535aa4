//! Settings files are read as the programs that they are for read them.

use testkit::{
    Setup,
    registry::{LOGIN, PASSWORD},
};

use super::{NAME, Network, with_password};

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_hosts_file_passes_only_if_containerd_2_uses_it() {
    let mut network = Network::with(Setup { version: "2", ..Setup::new("overlayfs") });
    network.node.start();
    let mirror = network.serve("mirror.test", |_, answer| answer);
    let hosts = network.node.folder().join("hosts").display().to_string();
    let plain = "[host.'https://mirror.test']\nskip_verify = true\n";
    let utf16 = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (file, cause) in [
        (plain.replace('\n', "\r\n").into_bytes(), None),
        (format!("{plain}dial_timeout = '0'").into(), None),
        ("Server = 'https://mirror.test'\nSkip_Verify = true".into(), None),
        (format!("\u{feff}{plain}").into(), Some("byte-order mark")),
        (utf16, Some("not UTF-8")),
        ([b"# f\xfcr\n", plain.as_bytes()].concat(), Some("not UTF-8")),
        (plain.replace(" = ", "\u{a0}= ").into(), Some("no-break space")),
        (plain.replace("test'", "test '").into(), Some("a space")),
        (plain.replace("https", "HTTPS").into(), Some("capitals")),
        (plain.replace("[host", "[Host").into(), Some("no header")),
        ("host.'https://mirror.test'.skip_verify = true".into(), Some("no header")),
        (format!("{plain}dial_timeout = '5 s'").into(), Some("not a duration")),
    ] {
        network.save("hosts/registry.test/hosts.toml", &file);
        let before = mirror.requests().len();
        network.node.ctr(&["content", "fetch-object", "--hosts-dir", &hosts, NAME]);
        let is_used = mirror.requests().len() > before;
        assert_eq!(is_used, cause.is_none(), "{}", String::from_utf8_lossy(&file));
        let ran = network.check(&[NAME, "--hosts-dir", &hosts]);
        match cause {
            Some(cause) => ran.exits(2).says(cause),
            None => ran.finds(&[]),
        };
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn pull_secrets_are_found_among_documents_and_in_lists() {
    let network = Network::new();
    let _registry = network.serve("registry.test", with_password);
    let secret = |host: &str| {
        let config = format!(r#"{{"auths": {{"{host}": {{"auth": "{LOGIN}"}}}}}}"#);
        serde_json::json!({"kind": "Secret", "stringData": {".dockerconfigjson": config}})
    };
    let (own, other) = (secret("registry.test"), secret("other.test"));
    for file in [
        format!("---\n{own}\n---\n"),
        format!("{own}\n---\n"),
        format!("kind: Namespace\n---\n{other}\n---\n# none\n---\n{own}\n"),
        format!("kind: List\nitems:\n- {own}\n- {other}\n"),
        format!(r#"{{"kind": "List", "items": [{other}, {own}]}}"#),
    ] {
        network.check(&[NAME, "--auth-file", &network.save("secret", file)]).finds(&[]);
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn registries_yaml_may_have_empty_values_and_repeated_keys() {
    let network = Network::new();
    let _mirror = network.serve("mirror.test", with_password);
    let mirror = "mirrors:\n  registry.test:\n    endpoint:\n    - https://mirror.test\n";
    let auth = format!(
        "    auth:\n      username: {}\n      password: {PASSWORD}\n",
        testkit::registry::USER
    );
    let login = format!("configs:\n  mirror.test:\n{auth}");
    for file in [
        format!(
            "{mirror}    -\n    - ''\n    rewrite:\n      '^none/':\n{login}    tls:\n      insecure_skip_verify:\n      ca_file:\n"
        ),
        format!("{mirror}{login}mirrors:\n  other.test:\nconfigs:\n  other.test:\n"),
        format!("mirrors:\n  registry.test:\n    endpoint: [storage.test]\n{mirror}{login}"),
        format!("{}    endpoint: [mirror.test]\n{login}", mirror.replace("//mirror", "//storage")),
        format!(
            "{mirror}{login}      password: wrong\n    auth:\n      password: {PASSWORD}\n---\n"
        ),
    ] {
        let path = network.save("registries.yaml", file);
        network.check(&[NAME, "--registries", &path]).finds(&[]).says("at mirror.test");
    }
    let _registry = network.serve("registry.test", |_, answer| answer);
    let path = network.save("registries.yaml", "mirrors:\nconfigs:\n");
    network.check(&[NAME, "--registries", &path]).finds(&[]).says("the registry itself");
}
