//! `imgverify registry` against Debian's docker-registry, with TLS and a password.

use std::fs;

use testkit::{
    Image, Layer, Ran,
    programs::tiny_base,
    registry::{Distribution, PASSWORD, USER},
};

use super::{Network, app, top, without_secrets};

/// A registries.yaml that sends docker.io to `site/` on the mirror.
fn registries(network: &Network) -> String {
    let ca = network.certificates.path("ca.crt");
    let text = format!(
        r#"
mirrors:
  docker.io:
    endpoint: ["https://mirror.test:5000"]
    rewrite:
      "^library/(.*)": "site/$1"
configs:
  mirror.test:5000:
    auth: {{username: {USER}, password: "{PASSWORD}"}}
    tls: {{ca_file: {ca}}}
"#
    );
    network.save("registries.yaml", text)
}

fn pod(name: &str, container: &str) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}, spec: {{containers: [{{name: main, {container}}}]}}}}\n"
    )
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_mirror_is_checked_under_the_names_that_pods_use() {
    let network = Network::new();
    let mirror = Distribution::start(&network.node, "mirror.test:5000", &network.certificates);
    let tool = app().gzip_layer(&Layer::new().file("tool", "1"));
    let broken = Image::new("broken").gzip_layer(&tiny_base()).command(&["absent"]);
    mirror.push(&app(), "site/app:v1");
    mirror.push(&tool, "site/tool:latest");
    mirror.push(&broken, "site/broken:v1");
    mirror.push(&app().on("s390x"), "site/foreign:v1");
    let registries = registries(&network);
    let check = |options: &[&str]| {
        without_secrets(Ran::of(network.untrusting(options).args(["--registries", &registries])))
    };

    let charts = network.save("good.yaml", pod("a", "image: app:v1") + &pod("b", "image: tool"));
    let report = check(&["--manifests", &charts]).finds(&[]).json();
    assert_eq!(report["images"][0]["names"][0], "docker.io/library/app:v1");
    assert_eq!(report["images"][0]["id"], app().id());
    assert_eq!(report["sources"][0], "docker.io: at mirror.test:5000 (library/app as site/app)");
    let totals = &report["totals"];
    assert_eq!([&totals["images"], &totals["layers"], &totals["containers"]], [2, 3, 2]);
    testkit::run::wait_for("the access log", || mirror.downloads(&top()) > 0);

    assert_eq!(check(&["--quick", "app:v1", "tool"]).finds(&[]).json()["mode"], "quick");
    check(&["broken:v1"]).finds(&["entrypoint-not-found"]);
    check(&["foreign:v1"]).finds(&["platform-missing"]);
    assert_eq!(
        mirror.downloads(&top()),
        1,
        "two images share it, and the later runs need no layer"
    );

    let list = network.save("images.txt", "app:v1\napp:v2\nnever:v1\n");
    check(&["--quick", "--expect", &list])
        .finds(&["image-missing"; 2])
        .says("app:v2 is not present");
    let charts = pod("a", "image: app:v2") + &pod("b", "image: app:v1, command: [nope]");
    let charts = network.save("bad.yaml", charts);
    let ran = check(&["--manifests", &charts]).finds(&["entrypoint-not-found", "image-missing"]);
    assert_eq!(ran.finding("image-missing")["containers"][0]["pod"], "a");
    assert_eq!(ran.finding("entrypoint-not-found")["containers"][0]["pod"], "b");
    check(&["--manifests", &charts, "app:v1"]).finds(&["entrypoint-not-found"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn damage_to_its_storage_is_found() {
    let network = Network::new();
    let mirror = Distribution::start(&network.node, "mirror.test:5000", &network.certificates);
    let tool = app().gzip_layer(&Layer::new().file("tool", "1"));
    mirror.push(&app(), "site/app:v1");
    mirror.push(&tool, "site/tool:v1");
    let registries = registries(&network);
    let check = |options: &[&str]| {
        network.check(&[&["--registries", &registries, "app:v1", "tool:v1"], options].concat())
    };

    let (file, mut bytes) = (mirror.blob(&top()), app().layers[1].1.clone());
    bytes[100_000] ^= 1;
    fs::write(&file, &bytes).unwrap();
    let finding = check(&[]).finds(&["blob-corrupt"]).finding("blob-corrupt");
    assert_eq!([&finding["blob"], &finding["location"]], [&top(), "mirror.test:5000"]);
    assert_eq!(finding["images"].as_array().unwrap().len(), 2);
    assert_eq!(finding["origin"], "image");
    check(&["--quick"]).finds(&[]);

    fs::write(&file, &bytes[..1000]).unwrap();
    check(&[]).finds(&["blob-corrupt"]).says("has the wrong size");
    check(&["--quick"]).finds(&["blob-corrupt"]);
    fs::remove_file(&file).unwrap();
    check(&[]).exits(1).says("blob-missing");
    check(&["--quick"]).exits(1).says("blob-missing");
    fs::write(&file, &app().layers[1].1).unwrap();

    let config = fs::read_to_string(mirror.blob(&tool.id())).unwrap();
    fs::write(mirror.blob(&tool.id()), config.replace("true", "TRUE")).unwrap();
    assert_eq!(check(&[]).finds(&["blob-corrupt"]).finding("blob-corrupt")["blob"], tool.id());
    fs::write(mirror.blob(&tool.id()), config).unwrap();

    // The layer is read in app, which comes first, and only tool has lost it.
    fs::remove_dir_all(mirror.link("site/tool", &top())).unwrap();
    let finding = check(&[]).finds(&["blob-missing"]).finding("blob-missing");
    assert_eq!(finding["images"], serde_json::json!([tool.id()]));
}
