//! Which hosts are asked, and what becomes of a wrong argument or file.

use imgverify::{Options, Registry, RegistryConfig};
use testkit::{
    Ran,
    archive::save,
    registry::{LOGIN, Response},
};

use super::{NAME, Network, top, with_changed_layer, without_secrets};
use crate::imgverify;

#[test]
#[ignore = "needs root: run scripts/test"]
fn mirrors_are_asked_in_their_order_and_the_registry_hides_nothing() {
    let network = Network::new();
    let registry = network.serve("registry.test", |_, answer| answer);
    let hosts = network.node.folder().join("hosts").display().to_string();
    let check = |settings: &str| {
        network.save("hosts/registry.test/hosts.toml", settings);
        network.check(&[NAME, "--hosts-dir", &hosts])
    };
    let both = "[host.'storage.test']\n[host.'mirror.test']\n";
    let empty = network.serve("storage.test", |_, _| Response::status(404));
    check("[host.'storage.test']").finds(&["image-missing"]);
    check(both)
        .finds(&["warning:unverified"])
        .says("storage.test: not found; mirror.test: cannot connect");

    let mirror = network.serve("mirror.test", |_, answer| answer);
    check(both).finds(&[]).says("registry.test: at storage.test, then mirror.test");
    assert_eq!(mirror.requests()[0].target, "/v2/team/app/manifests/v1?ns=registry.test");
    drop(empty);
    check(both).finds(&["note:unverified"]).says("storage.test failed");
    // containerd would take these bytes, and fail.
    let _damaged = network.serve("storage.test", with_changed_layer);
    assert_eq!(
        check(both).finds(&["blob-corrupt"]).finding("blob-corrupt")["location"],
        "storage.test"
    );
    assert_eq!(registry.requests().len(), 0);

    check("[host.'mirror.test']\ncapabilities = ['pull']").finds(&[]);
    let [request] = &registry.requests()[..] else { panic!("only the tag is the registry's") };
    assert_eq!(request.target, "/v2/team/app/manifests/v1");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_library_checks_a_registry_and_fills_a_cache() {
    let network = Network::new();
    let storage = super::storage();
    let server =
        testkit::registry::Server::start(&network.node, "127.0.0.1:5000", None, move |request| {
            storage.answer(request)
        });
    let config = RegistryConfig::default().auth_file(network.auth_file("a.test")).unwrap();
    let registry = Registry::new(config).image("127.0.0.1:5000/team/app:v1");
    assert!(
        !format!("{registry:?}").contains(&LOGIN[..16])
            && !format!("{registry:?}").contains("s3cret")
    );
    let cache = network.node.folder().join("cache");
    let report =
        network.node.in_network(|| registry.verify(&Options::default().cache(&cache))).unwrap();
    assert!(report.is_ok(), "{report:?}");
    assert_eq!((report.totals().layers, report.totals().files), (2, 8));
    assert_eq!(server.gets(&top()).len(), 1);
    let diff_id = super::app().diff_id(1);
    network.node.sh(&format!("find {} -type f", cache.display())).says(&diff_id["sha256:".len()..]);
}

/// Each ends before any connection is made.
#[test]
fn wrong_arguments_and_files_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let refused = |arguments: &[&str], words: &str| {
        let ran = Ran::of(imgverify().current_dir(&folder).arg("registry").args(arguments));
        without_secrets(ran).exits(2).says(words);
    };
    refused(&[], "required arguments");
    refused(&["https://a.test/app"], "not an image name");
    for (flag, text, words) in [
        ("--registries", "", "it has no mirrors and no configs"),
        (
            "--registries",
            "configs:\n  a.test:\n    auth:\n      password: *s3cret\n",
            "file, line 4",
        ),
        ("--registries", "mirrors: {a.test: {endpoints: [b.test]}}", "write endpoint and rewrite"),
        (
            "--registries",
            "mirrors: {a.test: {endpoint: ['ftp://u:s3cret@b.test']}}",
            "neither http nor https",
        ),
        ("--auth-file", "{}", "it holds no credential"),
        (
            "--auth-file",
            r#"{"auths": {"a.test": {"auth": "s3cret"}}}"#,
            "not user:password in base64",
        ),
        ("--auth-file", r#"{"auths": "s3cret"}"#, "file, line 1"),
        ("--auth-file", "kind: ConfigMap\ndata: {a: s3cret}", "give one pull secret"),
    ] {
        save(&folder, "file", text);
        refused(&["not a name", flag, "file"], words);
    }
    refused(&["not a name", "--auth-file", "file", "--output", "file"], "which is an input");
    save(&folder, "hosts/a.test/hosts.toml", "[header]\nx-key = s3cret\n");
    refused(&["not a name", "--hosts-dir", "hosts"], "hosts/a.test/hosts.toml, line 2");
    refused(&["not a name", "--hosts-dir", "hosts/a.test"], "a folder for each registry");
    refused(&["not a name", "--hosts-dir", "absent"], "cannot read absent");
}
