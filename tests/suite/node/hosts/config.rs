//! Settings that their own program cannot load.

use testkit::{Archive, Image, Ran, Setup, programs::tiny_base};

use super::discovery::node_at;
use crate::root_tests;

fn a_config_is_a_gap_if_containerd_refuses_it(version: &'static str) {
    let layout = Some(["/run/store", "/run/own.sock", "/run/config.toml"].map(String::from));
    let node = Setup { version, layout, ..Setup::new("overlayfs") }.start();
    let image = Image::new("app").layer(&tiny_base()).command(&["true"]);
    node.import(&Archive::oci(&[&image]), &[]);
    node.sh("echo 'root = ' >/run/broken.toml; echo 'version = 2' >/run/sound.toml").success();
    let configs: [&[u8]; 17] = [
        b"",
        b"version = 2\r\nunknown = 1\r\n",
        b"\xef\xbb\xbfversion = 2\n",
        b"\xff\xfev\0=\x002\0",
        b"version = 2\n# caf\xe9\n",
        b"version\xc2\xa0= 2\n",
        b"\0\0\0\0",
        b"version = 2\npassword = \"hunter2\n",
        b"version = 2\n[grpc]\n[grpc]\n",
        b"version = '2'\n",
        b"version = 2\nroot = 5\n",
        b"version = 9\n",
        b"version = 2\ndisabled_plugins = ['cri']\n",
        b"version = 2\n[plugins.cri]\nx = 1\n",
        b"version = 2\nimports = ['sound.toml', 'absent/*.toml']\n",
        b"version = 2\nimports = ['broken.toml']\n",
        b"version = 2\nimports = ['/run/node']\n",
    ];
    for config in configs {
        Ran::fed(&mut node.command("cat >/run/config.toml"), config).success();
        let is_refused = node.sh("containerd -c /run/config.toml config dump").status != 0;
        let report = node.verify(&["--quick"]);
        let expected = if is_refused { &["warning:unverified"][..] } else { &[] };
        assert_eq!(report.summary(), expected, "{}: {report:?}", config.escape_ascii());
        assert!(!report.stdout.contains("hunter2"));
    }
    // `config dump` of containerd 2 passes over this, and the daemon does not.
    node.sh("echo \"imports = ['/run/absent.toml']\" >/run/config.toml").success();
    node.verify(&["--quick"]).finds(&["warning:unverified"]).says("/run/absent.toml");
}

root_tests!(a_config_is_a_gap_if_containerd_refuses_it { v1_6: "1.6"; v1_7: "1.7"; v2: "2"; });

#[test]
#[ignore = "needs root: run scripts/test"]
fn no_other_store_passes_for_one_whose_settings_cannot_be_read() {
    let mut node = node_at("/var/lib/containerd", "/run/containerd/containerd.sock");
    node.stop();
    let discover = || node.imgverify(&["node", "--format", "json"]);
    discover().finds(&[]);
    for (file, text) in [
        ("/etc/containerd/config.toml", "root = \"/mnt/store"),
        ("/etc/docker/daemon.json", "{\"data-root\": \"/mnt/store\",}"),
        ("/etc/rancher/k3s/config.yaml", "data-dir: /mnt/store\ntoken: \"hunter2"),
    ] {
        node.sh(&format!("mkdir -p $(dirname {file}); echo '{text}' >{file}")).success();
        let report = discover().finds(&["warning:unverified"]).says(file);
        assert!(!report.stdout.contains("hunter2"));
        node.sh("mv /var/lib/containerd /var/lib/moved").success();
        discover().exits(2).says(file);
        node.imgverify(&["repair", "--apply", "--boot"]).exits(2).says(file);
        node.sh(&format!("mv /var/lib/moved /var/lib/containerd; rm {file}")).success();
    }

    // k3s takes a repeated key, and a file with nothing in it.
    node.sh(
        "mkdir -p /mnt/k3s/agent; cp -a /var/lib/containerd /mnt/k3s/agent; cd /etc/rancher/k3s
        printf 'data-dir: /old\\ndata-dir: /mnt/k3s\\n' >config.yaml
        mkdir config.yaml.d; echo '# nothing' >config.yaml.d/empty.yaml",
    )
    .success();
    discover().finds(&[]).says("/mnt/k3s/agent/containerd");
}
