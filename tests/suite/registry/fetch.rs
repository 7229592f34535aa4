//! `--fetch` on nodes that have pulled through CRI, and have discarded their layers.

use std::fs;

use serde_json::json;
use testkit::{
    Archive, Image, Layer, Ran, Setup,
    programs::{busybox_base, tiny_base},
    registry::{Distribution, Ending, LOGIN, PASSWORD, Response, Server, USER},
};

use super::{NAME, Network, app, top, with_changed_layer, with_password, without_secrets};
use crate::root_tests;

/// The sandbox image is the tests' one image, so that none is missing.
const CRI: &str = r#"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.test/team/app:v1"
cni.conf_dir = "/run/cni"
containerd.discard_unpacked_layers = true
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".registry]
"#;
pub(super) const HOSTS_DIR: &str = "config_path = '/run/node/certs.d'\n";
/// With this file in place, the kubelet's other files are not looked for on the machine.
const EMPTY_KUBELET: &str = "mount -t tmpfs -o mode=755 tmpfs /var/lib; mkdir /var/lib/kubelet; echo {} >/var/lib/kubelet/config.json";

/// `registry` is more of CRI's registry table.
pub(super) fn setup(registry: &str) -> Setup {
    let config = format!("{CRI}{registry}");
    Setup { cri: true, config, before: EMPTY_KUBELET.into(), ..Setup::new("overlayfs") }
}

impl Network {
    pub(super) fn start(setup: Setup) -> Self {
        let mut network = Self::with(setup);
        let ca = network.certificates.path("ca.crt");
        network.write("/run/node/certs.d/registry.test/ca.crt", fs::read(ca).unwrap());
        network.node.start();
        network
    }

    /// Writes a file in the node's namespaces.
    pub(super) fn write(&self, path: &str, text: impl AsRef<[u8]>) {
        let script = format!("install -D -m 755 /dev/stdin {path}");
        Ran::fed(&mut self.node.command(&script), text.as_ref()).success();
    }

    /// Gives registry.test these mirrors, and then `server`.
    fn set_hosts(&self, server: &str, mirrors: &[&str]) {
        let mut text = format!("server = '{server}'\nca = 'ca.crt'\n[host]\n");
        for mirror in mirrors {
            text += &format!("[host.'{mirror}']\nca = 'ca.crt'\n");
        }
        self.write("/run/node/certs.d/registry.test/hosts.toml", text);
    }

    pub(super) fn pull(&self, login: Option<(&str, &str)>) {
        self.node.cri_pull(NAME, login).unwrap();
        self.node.collect_garbage();
        assert!(!self.node.blob(&top()).exists(), "the node keeps its layers");
    }

    pub(super) fn damage(&self) {
        fs::write(self.node.snapshot_with("srv/motd").join("srv/motd"), "jello\n").unwrap();
    }

    #[track_caller]
    fn fetch(&self, options: &[&str]) -> Ran {
        without_secrets(self.node.verify(&[&["--fetch"], options].concat()))
    }
}

/// Asserts that the scan is incomplete for `reason`, and blames nothing.
#[track_caller]
pub(super) fn assert_incomplete(ran: Ran, reason: &str) {
    ran.finds(&["warning:unverified"]).says(reason);
}

root_tests!(a_node_is_verified_and_repaired_with_only_fetch {
    containerd_1_6: "1.6";
    containerd_2: "2";
});

fn a_node_is_verified_and_repaired_with_only_fetch(version: &'static str) {
    let login = format!(
        "configs.'mirror.test:5000'.auth = {{ username = '{USER}', password = '{PASSWORD}' }}"
    );
    let network = Network::start(Setup { version, ..setup(&format!("{HOSTS_DIR}{login}")) });
    let node = &network.node;
    let mirror = Distribution::start(node, "mirror.test:5000", &network.certificates);
    mirror.push(&app(), "team/app:v1");
    network.set_hosts("https://registry.test", &["https://mirror.test:5000"]);
    network.pull(None);
    let downloads = |expected: usize| {
        testkit::run::wait_for("the access log", || mirror.downloads(&top()) >= expected);
        assert_eq!(mirror.downloads(&top()), expected);
    };

    node.verify(&[]).finds(&["warning:layer-discarded"]).says("--fetch");
    downloads(0);
    assert_eq!(network.fetch(&[]).finds(&[]).json()["totals"]["snapshots"], 2);
    downloads(1);

    network.damage();
    fs::remove_file(node.snapshot_with("bin/true").join("bin/true")).unwrap();
    node.run(&app(), &[]).exits(1).says("executable file not found");
    network.fetch(&[]).exits(1).says("file-missing").says("file-modified");
    without_secrets(node.repair(&["--fetch", "--apply"])).success();
    network.fetch(&[]).finds(&[]);
    node.run(&app(), &[]).success();
    assert_eq!(fs::read(node.snapshot_with("srv/motd").join("srv/motd")).unwrap(), b"hello\n");
    assert!(!node.blob(&top()).exists(), "what the node discards stays discarded");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_bad_mirror_is_passed_over_and_never_blames_the_node() {
    let network = Network::start(setup(HOSTS_DIR));
    let registry = network.serve("registry.test", |_, answer| answer);
    network.pull(None);
    network.set_hosts("https://registry.test", &["https://storage.test", "https://mirror.test"]);
    let _wrong = network.serve("storage.test", with_changed_layer);
    let _broken = network.serve("mirror.test", |_, answer| answer.ending(Ending::Cut(0)));
    network.fetch(&[]).finds(&[]);

    network.damage();
    network.fetch(&[]).finds(&["file-modified /srv/motd"]);
    drop(registry);
    let reasons = "storage.test: it serves other bytes; mirror.test: the connection broke";
    assert_incomplete(network.fetch(&[]).says("registry.test: cannot connect"), reasons);
    network.node.repair(&["--fetch", "--apply"]).exits(3);

    let _registry = network.serve("registry.test", |_, answer| answer.ending(Ending::Cut(80_000)));
    network.node.repair(&["--fetch", "--apply"]).success();
    network.fetch(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn good_bytes_are_taken_from_hosts_that_containerd_cannot_pull_from() {
    let network = Network::start(setup(HOSTS_DIR));
    let registry = network.serve("registry.test", |_, answer| answer);
    network.pull(None);
    drop(registry);
    network.set_hosts("https://registry.test", &["https://storage.test", "https://mirror.test"]);
    let _page = network.serve("storage.test", |_, _| Response::ok("<html>Please log in"));
    let faults: [fn(Response) -> Response; 2] = [
        |answer| answer.header("Content-Encoding", "gzip"),
        |answer| {
            Response::ok(testkit::image::zstd(&answer.body)).header("Content-Encoding", "zstd")
        },
    ];
    for fault in faults {
        let _mirror = network.serve("mirror.test", move |_, answer| fault(answer));
        network.fetch(&[]).finds(&[]);
    }
    assert_incomplete(network.fetch(&[]), "storage.test: it answers with a web page");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_layer_that_may_not_be_mended_is_not_downloaded() {
    let network = Network::start(setup(HOSTS_DIR));
    let node = &network.node;
    let image = app().gzip_layer(&busybox_base());
    let storage = testkit::registry::Storage::default().with("team/app:v1", &image);
    let answer = move |request: &_| storage.answer(request);
    let registry = Server::start(node, "registry.test:443", network.tls(), answer);
    network.pull(None);
    let cache = node.folder().join("cache");
    let options = ["--fetch", "--cache", cache.to_str().unwrap()];
    node.verify(&options).finds(&[]);
    // What `watch --repair` runs.
    let repair = [&options[..], &["--apply", "--unattended"]].concat();
    let is_left_without_a_download = |more: &[&str], reason: &str| {
        let before = registry.gets(&top()).len();
        node.repair(&[&repair, more].concat()).finds(&["file-modified /srv/motd"]).says(reason);
        assert_eq!(registry.gets(&top()).len(), before, "{reason}");
    };

    let id = testkit::node::unique();
    node.container(&["run", "-d", "--null-io"], &[], &image, &id, &["/bin/sleep", "600"]).success();
    network.damage();
    is_left_without_a_download(&[], "because it is under container");
    node.ctr(&["tasks", "rm", "--force", &id]).success();
    is_left_without_a_download(&["--quarantine-limit", "0"], "has no room");
    let folder = node.snapshot_with("srv/motd").join("srv");
    node.sh(&format!("chattr +i {folder:?}")).success();
    let before = registry.gets(&top()).len();
    let refused = node.repair(&repair);
    node.sh(&format!("chattr -i {folder:?}")).success();
    refused.exits(1).says("chattr");
    assert_eq!(registry.gets(&top()).len(), before);

    node.repair(&repair).finds(&[]);
    network.damage();
    is_left_without_a_download(&[], "went bad again");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn damaged_blobs_and_documents_are_replaced() {
    let config = setup(HOSTS_DIR).config.replace("layers = true", "layers = false");
    let network = Network::start(Setup { config, ..setup("") });
    let node = &network.node;
    let registry = network.serve("registry.test", |_, answer| answer);
    node.cri_pull(NAME, None).unwrap();
    let pulled = registry.requests().len();
    network.fetch(&[]).finds(&[]);
    assert_eq!(registry.requests().len(), pulled, "a node that has its layers needs nothing");

    let manifest = Archive::default().add_image(&app())["digest"].as_str().unwrap().to_owned();
    for digest in [top(), app().id(), manifest] {
        let good = fs::read(node.blob(&digest)).unwrap();
        fs::write(node.blob(&digest), vec![0; good.len()]).unwrap();
        let before = registry.requests().len();
        node.repair(&["--apply"]).exits(1);
        assert_eq!(registry.requests().len(), before, "without --fetch no connection is made");
        network.fetch(&[]).finds(&["blob-corrupt"]);
        node.repair(&["--fetch", "--apply"]).success();
        assert_eq!(fs::read(node.blob(&digest)).unwrap(), good);
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_imported_image_is_matched_by_diff_id() {
    let network = Network::start(setup(HOSTS_DIR));
    let node = &network.node;
    // docker save has the same config, with layers that are not compressed.
    let mut saved = app();
    for (_, blob) in &mut saved.layers {
        *blob = testkit::image::gunzip(blob);
    }
    node.import(&Archive::docker(&[&saved]), &[]);
    node.collect_garbage();
    let listed = node.ctr(&["content", "ls", "-q"]).success().stdout;
    node.remove_blobs(
        listed.lines().filter(|digest| fs::metadata(node.blob(digest)).unwrap().len() > 2000),
    );
    network.damage();

    let registry = network.serve("registry.test", |_, answer| answer);
    network.fetch(&[]).finds(&["file-modified /srv/motd"]);
    assert_eq!(registry.gets(&top()).len(), 1);
    drop(registry);

    // The tag has moved on, and the new image shares only the base.
    let newer =
        Image::new("app").gzip_layer(&tiny_base()).gzip_layer(&Layer::new().file("new", ""));
    let storage = testkit::registry::Storage::default().with("team/app:v1", &newer);
    let _moved = Server::start(node, "registry.test:443", network.tls(), move |request| {
        storage.answer(request)
    });
    assert_incomplete(network.fetch(&[]), "the image of that name there does not have this layer");
    // A later host still has the old image, and calls its manifest JSON.
    network.set_hosts("https://mirror.test", &["https://registry.test"]);
    let _mirror = network.serve("mirror.test", |_, answer| Response {
        headers: vec![("Content-Type".into(), "application/json".into())],
        ..answer
    });
    node.repair(&["--fetch", "--apply"]).success();
    network.fetch(&[]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn inline_mirrors_the_daemons_proxy_and_given_mirrors_are_used() {
    let mirrors = "mirrors.'registry.test'.endpoint = ['https://mirror.test']\n\
                   configs.'mirror.test'.tls.ca_file = '/run/node/certs.d/registry.test/ca.crt'";
    let environment = &[("HTTPS_PROXY", "http://proxy.test:3128")];
    let network = Network::start(Setup { version: "1.7", environment, ..setup(mirrors) });
    let proxy = Server::start(&network.node, "proxy.test:3128", None, |request| {
        Response::status(if request.target == "registry.test:443" { 502 } else { 200 })
    });
    let mirror = network.serve("mirror.test", |_, answer| answer);
    network.pull(None);
    let tunnels = proxy.requests().len();
    network.fetch(&[]).finds(&[]);
    assert_eq!(mirror.gets(&top()).len(), 2);
    assert_eq!(proxy.requests().len(), tunnels + 2);

    let given = network.serve("storage.test", |_, answer| answer);
    let ca = network.certificates.path("ca.crt");
    let registries = json!({
        "mirrors": {"*": {"endpoint": ["storage.test"]}},
        "configs": {"storage.test": {"tls": {"ca_file": ca}}},
    });
    let registries = network.save("registries.yaml", registries.to_string());
    network.fetch(&["--registries", &registries]).finds(&[]);
    assert_eq!((given.gets(&top()).len(), mirror.gets(&top()).len()), (1, 2));
    network.node.verify(&["--registries", &registries]).exits(2).says("--fetch");
}

/// A credential provider that answers if it finds `marker`, and records that it ran.
pub(super) fn plugin(marker: &str) -> String {
    let auth = json!({"*.test": {"username": USER, "password": PASSWORD}});
    let answer =
        json!({"kind": "CredentialProviderResponse", "cacheKeyType": "Registry", "auth": auth});
    format!(
        "#!/bin/sh\ncat >>/run/node/asked\necho s3cret >&2\n[ -e {marker} ] && echo '{answer}'\n"
    )
}

pub(super) const PROVIDERS: &str = "
apiVersion: kubelet.config.k8s.io/v1
kind: CredentialProviderConfig
providers:
  - name: cloud
    apiVersion: credentialprovider.kubelet.k8s.io/v1
    matchImages: ['*.test']
    defaultCacheDuration: 12h
";

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_kubelets_logins_and_plugins_are_used() {
    let network = Network::start(setup(HOSTS_DIR));
    let node = &network.node;
    let _registry = network.serve("registry.test", with_password);
    network.pull(Some((USER, PASSWORD)));
    let no_login = "registry.test: it refuses access without credentials";
    assert_incomplete(network.fetch(&[]), no_login);
    network.fetch(&["--auth-file", &network.auth_file("registry.test")]).finds(&[]);

    let config = json!({"auths": {"registry.test": {"auth": LOGIN}}});
    network.write("/var/lib/kubelet/config.json", config.to_string());
    network.fetch(&[]).finds(&[]);
    network.write("/var/lib/kubelet/config.json", "{}");

    // A shell stands in for the kubelet, of which only the name and the flags count.
    network.write("/run/node/providers.yaml", PROVIDERS);
    network.write("/run/node/plugins/cloud", plugin("/run/node/cloud.json"));
    network.write("/run/node/kubelet", "echo >/run/user/61000/$UID; sleep 1000; exit");
    let start_kubelet = |user: u32| {
        let flags = "--image-credential-provider-config=/run/node/providers.yaml \
                     --image-credential-provider-bin-dir /run/node/plugins";
        node.sh(&format!(
            "setpriv --reuid {user} bash -c 'exec -a kubelet bash /run/node/kubelet {flags}' &>/dev/null &
             until [ -e /run/user/61000/{user} ]; do sleep 0.02; done"
        ))
        .success();
    };
    start_kubelet(testkit::node::USER);
    assert_incomplete(network.fetch(&[]), no_login);
    node.sh("test ! -e /run/node/asked").success();
    start_kubelet(0);
    assert_incomplete(network.fetch(&[]), "the credential provider cloud failed");
    network.write("/run/node/cloud.json", "");
    network.fetch(&[]).finds(&[]);
    node.sh("cat /run/node/asked").says(r#""image":"registry.test/team/app""#);

    // As in a pod: the host's files are only below the host root, for the plugin too.
    let pod = r#"mkdir /run/host; mount --rbind / /run/host; mount -t tmpfs tmpfs /run/node
                 imgverify node --format json --fetch --host-root /run/host --address "$1""#;
    let mut command = node.command(r#"exec unshare --mount bash -ec "$POD" - "$@""#);
    without_secrets(Ran::of(command.env("POD", pod).arg(&node.socket))).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_rootless_users_config_gets_nothing_from_root() {
    let environment = &[("HTTPS_PROXY", "http://proxy.test:3128")];
    // The registry table is read also where CRI is off.
    let setup =
        Setup { rootless: true, cri: false, environment, ..setup("config_path = '/tmp/certs.d'") };
    let mut network = Network::with(Setup { snapshotter: "native", ..setup });
    let folder = network.node.folder().join("certs.d/registry.test");
    let root = folder.parent().unwrap().display().to_string();
    network.node.setup.config = network.node.setup.config.replace("/tmp/certs.d", &root);
    network.node.start();
    let node = &network.node;
    node.import(&Archive::oci(&[&app()]), &[]);
    node.remove_blobs([top()]);

    let proxy = Server::start(node, "proxy.test:3128", None, |_| Response::status(200));
    let as_root = || {
        let mut command =
            node.command(r#"exec imgverify node --format json --fetch --address "$1""#);
        without_secrets(Ran::of(command.arg(&node.socket)))
    };
    let ca = network.certificates.path("ca.crt");
    network.save("certs.d/registry.test/hosts.toml", format!("ca = {ca:?}"));
    let open = network.serve("registry.test", |_, answer| answer);
    as_root().finds(&[]);
    assert_eq!(proxy.requests().len(), 0, "root takes no proxy from the user");
    network.fetch(&[]).finds(&[]);
    assert_eq!(proxy.requests().len(), 1, "the user does");

    // Anyone may read the file, and only root may reach it.
    node.sh(&format!("chmod 700 $(dirname {ca})")).success();
    assert_incomplete(as_root(), "ca.crt: Permission denied");
    node.sh(&format!("chmod 755 $(dirname {ca})")).success();
    drop(open);

    let closed = network.serve("registry.test", with_password);
    network.write(
        "/var/lib/kubelet/config.json",
        json!({"auths": {"registry.test": {"auth": LOGIN}}}).to_string(),
    );
    network.write("/var/lib/kubelet/credential-provider-config.yaml", PROVIDERS);
    network.write("/var/lib/kubelet/credential-provider/cloud", plugin("/"));
    assert_incomplete(as_root(), "it refuses access without credentials");
    assert!(closed.requests().iter().all(|request| request.header("authorization").is_none()));
    node.sh("test ! -e /run/node/asked").success();
}
