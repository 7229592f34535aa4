use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use imgverify_engine::{Options, fs::files::Files, source::ProviderPaths};

use super::*;

/// Each password that `keychain` has for `path` on `host`, and then each problem.
fn passwords(keychain: &Keychain, host: &str, path: &str) -> Vec<String> {
    let found = keychain.candidates(&Run::new(&Options::default()), host, path);
    let passwords = found.credentials.into_iter().map(|credential| match credential.secret {
        Secret::Password { password, .. } => password,
        Secret::IdentityToken(token) | Secret::RegistryToken(token) => token,
    });
    passwords.chain(found.problems).collect()
}

fn keychain(text: &str) -> Keychain {
    let mut keychain = Keychain::default();
    keychain.add(AuthFile::parse(Path::new("file"), text));
    keychain
}

#[test]
fn every_form_of_a_login_gives_the_same_password() {
    // dTpwOnE= is u:p:q.
    for text in [
        r#"{"auths": {"a.test": {"auth": "dTpwOnE="}}}"#,
        r#"{"auths": {"https://a.test/v1/": {"auth": "dTpwOnEK"}}, "credsStore": ""}"#,
        r#"{"auths": {"a.test": {"username": "u", "password": "p:q", "email": null}}}"#,
        r#"{"a.test": {"auth": "dTpwOnE"}}"#,
        "kind: Secret\ndata:\n  .dockerconfigjson: eyJhdXRocyI6eyJhLnRlc3QiOnsiYXV0aCI6ImRUcHdPbkU9In19fQ==",
        "---\nkind: Secret\nstringData:\n  .dockercfg: '{\"a.test\": {\"auth\": \"dTpwOnE=\"}}'",
    ] {
        assert_eq!(passwords(&keychain(text), "a.test", "app"), ["p:q"], "{text}");
        assert!(passwords(&keychain(text), "b.test", "app").is_empty(), "{text}");
    }
}

#[test]
fn the_most_specific_login_comes_first() {
    let login = |password| serde_json::json!({"username": "u", "password": password});
    let auths = serde_json::json!({"auths": {"*.test": login("3"), "a.test": login("2"), "a.test/team": login("1")}});
    assert_eq!(passwords(&keychain(&auths.to_string()), "a.test", "team/app"), ["1", "2", "3"]);
}

#[test]
fn a_pull_secret_names_no_helper() {
    let text =
        r#"{"kind": "Secret", "stringData": {".dockerconfigjson": "{\"credsStore\": \"x\"}"}}"#;
    assert!(AuthFile::parse(Path::new("file"), text).unwrap().is_empty());
}

#[test]
fn a_provider_runs_for_its_images_once_and_only_if_it_is_protected() {
    let folder = tempfile::tempdir().unwrap();
    let paths =
        ProviderPaths { config: folder.path().join("config.yaml"), programs: folder.path().into() };
    let log = folder.path().join("log");
    let config = format!(
        "providers:\n- {{name: plugin, matchImages: ['*.test'], apiVersion: v1, defaultCacheDuration: 1h, \
         args: [{}], env: [{{name: WORD, value: given}}]}}",
        log.display()
    );
    fs::write(&paths.config, config).unwrap();
    // Written by another process: a fork in another test would keep it open, and so busy.
    let script = r#"#!/bin/sh
cat >>"$1"
echo '{"kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
       "auth": {"a.test": {"username": "u", "password": "'$WORD'"}}}'"#;
    let mut write = std::process::Command::new("sh");
    write.args(["-c", r#"printf %s "$0" >plugin && chmod 755 plugin"#, script]);
    assert!(write.current_dir(&folder).status().unwrap().success());
    let keychain = || Keychain {
        providers: provider::read(&Files::default(), &paths, &Default::default()).unwrap(),
        ..Keychain::default()
    };

    let first = keychain();
    assert_eq!(passwords(&first, "a.test", "app"), ["given"]);
    assert_eq!(passwords(&first, "a.test", "other"), ["given"]);
    assert!(passwords(&first, "a.example", "app").is_empty());
    let request: serde_json::Value = serde_json::from_slice(&fs::read(&log).unwrap()).unwrap();
    assert_eq!(
        request,
        serde_json::json!({"kind": "CredentialProviderRequest", "apiVersion": "v1", "image": "a.test/app"})
    );

    fs::set_permissions(folder.path().join("plugin"), fs::Permissions::from_mode(0o757)).unwrap();
    assert_eq!(
        passwords(&keychain(), "a.test", "app"),
        ["the credential provider plugin can be changed by another user, so it is not run"]
    );
}
