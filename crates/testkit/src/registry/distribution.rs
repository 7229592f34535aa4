//! Debian's docker-registry, with TLS and a password.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Stdio},
};

use serde_json::json;

use super::{Certificates, PASSWORD, USER, network::address_of};
use crate::{Archive, Image, Node, Ran, archive::save, node, run::wait_for};

/// It ends when it is dropped.
pub struct Distribution<'a> {
    node: &'a Node,
    host: String,
    folder: PathBuf,
    process: Child,
}

impl<'a> Distribution<'a> {
    /// Listens on `host`, such as `mirror.test:5000`.
    pub fn start(node: &'a Node, host: &str, certificates: &Certificates) -> Self {
        let (certificate, key) = (certificates.path("server.crt"), certificates.path("server.key"));
        Self::with_tls(node, host, json!({"certificate": certificate, "key": key}))
    }

    /// The same, with `tls` as that table of its config.
    pub fn with_tls(node: &'a Node, host: &str, tls: serde_json::Value) -> Self {
        let folder = node.folder().join(node::unique());
        let mut htpasswd = std::process::Command::new("htpasswd");
        let logins = Ran::of(htpasswd.args(["-nbB", "-C4", USER, PASSWORD])).success().stdout;
        let config = json!({
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": folder.join("data")}},
            "auth": {"htpasswd": {"realm": "test", "path": save(&folder, "htpasswd", logins)}},
            "http": {"addr": address_of(host), "tls": tls},
        });
        let program = node::tools().join("docker-registry/usr/bin/docker-registry");
        assert!(program.exists(), "{} is missing: run scripts/test", program.display());
        let log = fs::File::create(folder.join("log")).unwrap();
        // The shell stays, so that closing its input ends the registry.
        let mut command = node.command(r#""$@" & read -r _ || kill $!; wait"#);
        command.arg(program).arg("serve").arg(save(&folder, "config.yml", config.to_string()));
        command.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);
        let registry = Self { node, host: host.into(), folder, process: command.spawn().unwrap() };
        wait_for("docker-registry", || registry.log().contains("listening on"));
        registry
    }

    /// Pushes `image` to `path:tag` with skopeo, which changes none of its blobs.
    pub fn push(&self, image: &Image, path_and_tag: &str) {
        let archive = Archive::oci(&[image]).save(&self.folder, "push.tar");
        let mut command = self.node.command(r#"exec skopeo --insecure-policy copy -q "$@""#);
        command.args(["--preserve-digests", "--dest-tls-verify=false", "--dest-creds"]);
        command.arg(format!("{USER}:{PASSWORD}")).arg(format!("oci-archive:{}", archive.display()));
        Ran::of(command.arg(format!("docker://{}/{path_and_tag}", self.host))).success();
    }

    /// The file that holds a blob.
    pub fn blob(&self, digest: &str) -> PathBuf {
        let hex = &digest["sha256:".len()..];
        self.folder.join(format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// The folder that links a blob into the repository `path`.
    pub fn link(&self, path: &str, digest: &str) -> PathBuf {
        let repositories = self.folder.join("data/docker/registry/v2/repositories");
        repositories.join(path).join("_layers").join(digest.replace(':', "/"))
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap()
    }

    /// How often imgverify has been sent the blob `digest`, by the access log.
    pub fn downloads(&self, digest: &str) -> usize {
        let sent = format!("/blobs/{digest}");
        let is_download = |line: &&str| {
            ["\"GET ", &sent, "\" 200 ", "imgverify/"].iter().all(|part| line.contains(part))
        };
        self.log().lines().filter(is_download).count()
    }
}

impl Drop for Distribution<'_> {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
