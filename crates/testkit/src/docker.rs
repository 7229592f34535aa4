//! A real dockerd of a test's own, in the namespaces of a [`Node`]. It ends when they do.

use std::{fs, path::Path, process::Command};

use crate::{
    Image, Node, Ran,
    node::{self, tools},
    run::wait_for,
};

/// Where dockerd keeps its images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Its own graph driver, so that containerd holds no image.
    Classic,
    /// containerd's content store and snapshotter, in the namespace `moby`.
    Containerd,
}

/// Which containerd dockerd uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Containerd {
    /// The node's, which must be running.
    OfTheNode,
    /// One that dockerd starts, at /run/docker/containerd and /var/lib/docker/containerd.
    ItsOwn,
}

pub struct Docker<'a> {
    node: &'a Node,
    pid: String,
}

impl<'a> Docker<'a> {
    /// Starts dockerd with its usual paths: its root lies in the node's folder, and is mounted on
    /// /var/lib/docker in a private /var/lib.
    pub fn start(node: &'a Node, store: Store, containerd: Containerd) -> Self {
        Self::start_with(node, store, containerd, "", serde_json::json!({}))
    }

    /// The same, with the shell's `assignments` as its variables, and more `settings` in daemon.json.
    pub fn start_with(
        node: &'a Node,
        store: Store,
        containerd: Containerd,
        assignments: &str,
        settings: serde_json::Value,
    ) -> Self {
        let folder = node.folder().display();
        let mut config = serde_json::json!({
            "features": {"containerd-snapshotter": store == Store::Containerd},
            "bridge": "none",
            "iptables": false,
            "ip6tables": false,
            "ip-forward": false,
            "ip-masq": false,
        });
        for (key, value) in settings.as_object().unwrap() {
            config[key] = value.clone();
        }
        if store == Store::Classic {
            config["storage-driver"] = "overlay2".into();
        }
        if containerd == Containerd::OfTheNode {
            config["containerd"] = node.socket.to_str().into();
        }
        fs::write(node.folder().join("daemon.json"), config.to_string()).unwrap();
        let programs = tools().join("docker/usr");
        assert!(programs.exists(), "{} is missing: run scripts/test", programs.display());
        let pid = node
            .sh(&format!(
                "[ $(stat -fc %T /var/lib) = tmpfs ] || mount -t tmpfs tmpfs /var/lib
                mkdir -p /var/lib/docker {folder}/docker
                mount --bind {folder}/docker /var/lib/docker
                PATH=$PATH:{programs:?}/sbin:{programs:?}/bin
                {assignments} dockerd --config-file {folder}/daemon.json >{folder}/docker.log 2>&1 </dev/null &
                echo -n $!"
            ))
            .success()
            .stdout;
        wait_for("dockerd", || {
            let log = fs::read_to_string(node.folder().join("docker.log")).unwrap_or_default();
            assert_eq!(node.sh(&format!("kill -0 {pid}")).status, 0, "dockerd ended:\n{log}");
            log.contains("API listen on")
        });
        Self { node, pid }
    }

    pub fn stop(self) {
        self.node.sh(&format!("kill {}", self.pid)).success();
        wait_for("dockerd to end", || self.node.sh("[ -e /run/docker.pid ]").status != 0);
    }

    /// The `docker` program, pointed at this daemon.
    pub fn command(&self) -> Command {
        let mut command = self.node.command(r#"exec "$DOCKER" -H unix:///run/docker.sock "$@""#);
        command.env("DOCKER", tools().join("docker-cli/usr/bin/docker"));
        command.env("DOCKER_CONFIG", self.node.folder().join("docker-config"));
        command.env_remove("DOCKER_CONTEXT");
        command
    }

    pub fn docker(&self, arguments: &[&str]) -> Ran {
        Ran::of(self.command().args(arguments))
    }

    pub fn load(&self, images: &[&Image]) {
        let name = format!("{}.tar", node::unique());
        self.load_file(&crate::Archive::docker(images).save(self.node.folder(), &name));
    }

    pub fn load_file(&self, archive: &Path) {
        Ran::of(self.command().args(["load", "-i"]).arg(archive)).success();
    }
}
