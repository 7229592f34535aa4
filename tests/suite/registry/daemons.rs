//! `--fetch` goes where the node's daemons go: from a pod, and on Docker.

use std::fs;

use serde_json::json;
use testkit::{
    Ran, Setup,
    docker::{Containerd, Docker, Store},
    registry::{PASSWORD, Response, Server, USER},
};

use super::{
    Network,
    fetch::{HOSTS_DIR, PROVIDERS, assert_incomplete, plugin, setup},
    storage, top, with_password, without_secrets,
};

fn proxy(network: &Network) -> Server {
    Server::start(&network.node, "proxy.test:3128", None, |_| Response::status(200))
}

/// `node --fetch` as the chart's pod runs it: with its capabilities, its PATH and a host root.
/// The daemon's variables are hidden, as only some kernels refuse them.
fn from_a_pod(network: &Network) -> Ran {
    let pod = r#"mount --bind /dev/null /proc/$(cat $HOME/pid)/environ
        mkdir -p /run/host; mount --rbind / /run/host
        exec setpriv --bounding-set -all,+dac_read_search,+sys_admin,+sys_chroot env PATH=/run/built \
            imgverify node --format json --fetch --host-root /run/host --address "$1""#;
    let mut command = network.node.command(r#"exec unshare --mount bash -ec "$POD" - "$@""#);
    without_secrets(Ran::of(command.env("POD", pod).arg(&network.node.socket)))
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_pod_has_the_daemons_proxy_and_the_hosts_path() {
    let environment = &[("HTTPS_PROXY", "http://proxy.test:3128")];
    let network = Network::start(Setup { environment, ..setup(HOSTS_DIR) });
    let proxy = proxy(&network);
    let _registry = network.serve("registry.test", with_password);
    network.pull(Some((USER, PASSWORD)));

    // The plugin runs `cat`, and then a program that only the kubelet's PATH has.
    let script = plugin("/").replace("echo s3cret >&2", "[ $? = 0 ] || exit 1");
    network.write("/var/lib/kubelet/credential-provider-config.yaml", PROVIDERS);
    let install = |script: &str| {
        let script = script.replace("/run/node/asked", "/dev/null");
        network.write("/var/lib/kubelet/credential-provider/cloud", script);
    };
    install(&script);
    let tunnels = proxy.requests().len();
    from_a_pod(&network).finds(&[]);
    assert_eq!(proxy.requests().len(), tunnels, "the pod cannot read the daemon's variables");

    let units = "/run/systemd/system";
    let drop_in = "[Service]\nEnvironment=\"HTTPS_PROXY=http://proxy.test:3128\"\n";
    network.write(&format!("{units}/containerd.service.d/proxy.conf"), drop_in);
    from_a_pod(&network).finds(&[]);
    assert!(proxy.requests().len() > tunnels);

    install(&script.replace("cat ", "cloud-cli "));
    network.write("/run/cloud/bin/cloud-cli", "#!/bin/sh\n");
    assert_incomplete(from_a_pod(&network), "the credential provider cloud failed");
    network.write(&format!("{units}/kubelet.service"), "Environment=PATH=/run/cloud/bin");
    from_a_pod(&network).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn dockerds_mirrors_and_proxy_are_used() {
    let before = "mount -t tmpfs tmpfs /var/lib".into();
    let mut network = Network::with(Setup { before, ..Setup::new("overlayfs") });
    network.node.start();
    let node = &network.node;
    let proxy = proxy(&network);
    let _registry = network.serve("registry.test", |_, answer| answer);
    let storage = storage();
    let mirror =
        Server::start(node, "mirror.test:80", None, move |request| storage.answer(request));
    let fetch = || without_secrets(node.verify(&["--fetch"]));
    let start = |assignments: &str, settings| {
        Docker::start_with(node, Store::Containerd, Containerd::OfTheNode, assignments, settings)
    };
    let pull_and_lose_a_layer = |docker: &Docker<'_>, name: &str| {
        docker.docker(&["pull", name]).success();
        node.ctr(&["-n", "moby", "content", "rm", &top()]).success();
        node.collect_garbage();
    };

    // The mirror has no TLS, and is insecure by its network.
    let settings = json!({"registry-mirrors": ["https://mirror.test"], "insecure-registries": ["192.0.2.0/24"]});
    let docker = start("", settings);
    pull_and_lose_a_layer(&docker, "team/app:v1");
    fetch().finds(&[]);
    assert_eq!(mirror.gets(&top()).len(), 2);
    drop(mirror);
    assert_incomplete(fetch(), "mirror.test: cannot connect");
    docker.docker(&["rmi", "team/app:v1"]).success();
    docker.stop();

    // daemon.json wins over the variables, which give the CA.
    let ca = network.certificates.path("ca.crt");
    let assignments = format!("SSL_CERT_FILE={ca} HTTPS_PROXY=proxy.test:1");
    let docker = start(&assignments, json!({"proxies": {"https-proxy": "http://proxy.test:3128"}}));
    pull_and_lose_a_layer(&docker, super::NAME);
    let tunnels = proxy.requests().len();
    fetch().finds(&[]);
    assert_eq!(proxy.requests().len(), tunnels + 1);
    fs::write(node.folder().join("daemon.json"), "{}").unwrap();
    assert_incomplete(fetch(), "a proxy is set: proxy.test:1");
}
