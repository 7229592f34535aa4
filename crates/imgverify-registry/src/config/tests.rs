use std::{fs, path::Path};

use super::*;
use crate::repository::Repository;

/// The URL of `library/app`'s blobs on each host of `registry`.
fn urls(hosts: &Hosts, registry: &str) -> Vec<String> {
    let route = hosts.route(registry);
    assert_eq!(route.problem, None);
    let repository = Repository { registry: registry.into(), path: "library/app".into() };
    route.endpoints.iter().map(|endpoint| endpoint.url_of(&repository, "blobs").into()).collect()
}

fn tree(root: &Path, files: &[(&str, &str)]) -> Hosts {
    for (folder, text) in files {
        fs::create_dir_all(root.join(folder)).unwrap();
        fs::write(root.join(folder).join(hosts::FILE), text).unwrap();
    }
    Hosts { roots: vec![root.into()], ..Hosts::default() }
}

fn registries_file(text: &str) -> Hosts {
    let file = RegistriesFile::parse(Path::new("registries.yaml"), text).unwrap();
    Hosts { registries_file: Some(file), ..Hosts::default() }
}

#[test]
fn hosts_keep_the_order_of_their_file_and_the_server_comes_last() {
    let root = tempfile::tempdir().unwrap();
    let text =
        "[host.'z.test/cache']\r\n[host.'http://a.test:81/v2/hub']\r\noverride_path = true\r\n";
    assert_eq!(
        urls(&tree(root.path(), &[("docker.io", text)]), "docker.io"),
        [
            "https://z.test/cache/v2/library/app/blobs?ns=docker.io",
            "http://a.test:81/v2/hub/library/app/blobs?ns=docker.io",
            "https://registry-1.docker.io/v2/library/app/blobs",
        ]
    );
}

#[test]
fn the_first_folder_that_exists_decides() {
    let root = tempfile::tempdir().unwrap();
    let files = [
        ("a.test_5000_", "server = 'one.test'"),
        ("a.test:5000", "server = 'two.test'"),
        ("b.test:5000", "server = 'three.test'"),
        ("c.test", ""),
        ("_default", "server = 'four.test'"),
    ];
    let hosts = tree(root.path(), &files);
    for (registry, host) in [
        ("a.test:5000", "one.test"),
        ("b.test:5000", "three.test"),
        ("c.test", "c.test"),
        ("b.test", "four.test"),
    ] {
        let found: Vec<_> = hosts.route(registry).endpoints.iter().map(Endpoint::host).collect();
        assert_eq!(found, [host]);
    }
}

#[test]
fn k3s_goes_to_the_registry_only_if_the_file_has_a_server() {
    let root = tempfile::tempdir().unwrap();
    let mirror = "[host.'m.test']\nrewrite = { '^library/(.*)' = 'site/$1' }";
    let with_server = format!("server = ''\n{mirror}");
    let hosts =
        Hosts { k3s: true, ..tree(root.path(), &[("a.test", mirror), ("b.test", &with_server)]) };
    assert_eq!(urls(&hosts, "a.test"), ["https://m.test/v2/site/app/blobs?ns=a.test"]);
    assert_eq!(
        urls(&hosts, "b.test"),
        ["https://m.test/v2/site/app/blobs?ns=b.test", "https://b.test/v2/library/app/blobs"]
    );
}

#[test]
fn an_invalid_file_is_passed_over_and_named() {
    let root = tempfile::tempdir().unwrap();
    let route = tree(root.path(), &[("a.test", "\n[host")]).route("a.test");
    assert_eq!(route.endpoints.iter().map(Endpoint::host).collect::<Vec<_>>(), ["a.test"]);
    assert!(route.problem.unwrap().contains("a.test/hosts.toml, line 2"));
}

#[test]
fn only_containerd_1_uses_a_file_with_a_mark_or_with_no_header() {
    for text in ["\u{feff}[host.'m.test']", "host = {'m.test' = {}}"] {
        let root = tempfile::tempdir().unwrap();
        let hosts = tree(root.path(), &[("a.test", text)]);
        let first = |hosts: &Hosts| hosts.route("a.test").endpoints[0].host();
        assert_eq!(first(&hosts), "a.test");
        assert_eq!(first(&Hosts { version_1: true, ..hosts }), "m.test");
    }
}

#[test]
fn inline_mirrors_have_literal_paths_and_a_wildcard() {
    let table = "mirrors.'a.test'.endpoint = ['m.test/own', 'localhost:5000']\nmirrors.'*'.endpoint = ['n.test']";
    let hosts =
        Hosts { inline: Inline::decode(table.parse().unwrap()).unwrap(), ..Hosts::default() };
    assert_eq!(
        urls(&hosts, "a.test"),
        [
            "https://m.test/own/library/app/blobs?ns=a.test",
            "http://localhost:5000/v2/library/app/blobs?ns=a.test",
            "https://a.test/v2/library/app/blobs",
        ]
    );
    assert_eq!(urls(&hosts, "b.test")[0], "https://n.test/v2/library/app/blobs?ns=b.test");
}

#[test]
fn registries_yaml_rewrites_only_for_mirrors() {
    let hosts = registries_file(
        "mirrors:\n  a.test:\n    endpoint: [m.test]\n    rewrite: {'^library/': 'site/'}\n  b.test:\n  '*':\n    endpoint: [n.test]\n",
    );
    assert_eq!(
        urls(&hosts, "a.test"),
        ["https://m.test/v2/site/app/blobs?ns=a.test", "https://a.test/v2/library/app/blobs"]
    );
    assert_eq!(urls(&hosts, "c.test")[0], "https://n.test/v2/library/app/blobs?ns=c.test");
    let hosts = Hosts { mirrors_only: true, ..hosts };
    assert_eq!(urls(&hosts, "a.test"), ["https://m.test/v2/site/app/blobs?ns=a.test"]);
}

#[test]
fn loopback_is_reached_as_containerd_reaches_it() {
    for (registry, scheme, skip_verify, http_fallback) in [
        ("localhost:80", "http", false, false),
        ("localhost", "https", true, false),
        ("[::1]:5000", "https", true, true),
        ("a.test:5000", "https", false, false),
    ] {
        let endpoint = &Hosts::default().route(registry).endpoints[0];
        let found = (endpoint.url.scheme(), endpoint.tls.skip_verify, endpoint.http_fallback);
        assert_eq!(found, (scheme, skip_verify, http_fallback), "{registry}");
    }
}
