//! A real containerd of a test's own, in private mount, pid and network namespaces.
//!
//! The namespaces' first process reads a pipe from the test. When that closes, however the test
//! ends, the kernel ends every daemon and container in them and drops every mount.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use crate::{
    Archive, Image, Ran,
    run::{self, wait_for},
};

pub const SNAPSHOTTERS: [&str; 3] = ["overlayfs", "fuse-overlayfs", "native"];
pub const VERSIONS: [&str; 3] = ["1.6", "1.7", "2"];
/// The rootless user. Its subordinate ids start at 200000.
pub const USER: u32 = 61000;
const AS_USER: &str = "setpriv --reuid 61000 --regid 61000 --clear-groups";

/// Sets the namespaces up. The user and the programs are put where that user can reach them.
const PREPARE: &str = r#"
set -e
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /var/cache
mkdir -p /run/tools /run/built /run/node /run/user/61000
mount --bind "$TOOLS" /run/tools
mount --bind "$BUILT" /run/built
mount --bind "$PROGRAM" /run/built/imgverify
chown 61000:61000 /run/user/61000
{ cat /etc/passwd; echo "tester:x:61000:61000::$HOME:/bin/sh"; } >/run/node/passwd
echo "tester:200000:65536" | tee /run/node/subuid >/run/node/subgid
for file in passwd subuid subgid; do mount --bind /run/node/$file /etc/$file; done
mknod -m 666 /run/node/fuse c 10 229
mount --bind /run/node/fuse /dev/fuse
ip link set lo up
echo ready
read -r _
"#;

#[derive(Clone)]
pub struct Setup {
    pub version: &'static str,
    pub snapshotter: &'static str,
    pub umask: &'static str,
    pub rootless: bool,
    /// Gives a rootless daemon a pid namespace of its own, as k3s does.
    pub pid_namespace: bool,
    /// On a damaged database containerd can take all the machine's memory.
    pub limits_memory: bool,
    /// Runs the CRI plugin.
    pub cri: bool,
    /// Variables that only the daemon has.
    pub environment: &'static [(&'static str, &'static str)],
    /// More of config.toml.
    pub config: String,
    /// Shell commands that run as root in the namespaces first. `$ROOT` is containerd's root.
    pub before: String,
    /// The root, socket and config file inside the namespaces, in place of the test's own.
    pub layout: Option<[String; 3]>,
}

impl Setup {
    pub fn new(snapshotter: &'static str) -> Self {
        Self {
            version: "2",
            snapshotter,
            umask: "022",
            rootless: false,
            pid_namespace: false,
            limits_memory: false,
            cri: false,
            environment: &[],
            config: String::new(),
            before: String::new(),
            layout: None,
        }
    }

    pub fn start(self) -> Node {
        let mut node = self.prepare();
        node.start();
        node
    }

    /// The namespaces, with no daemon yet.
    pub fn prepare(self) -> Node {
        assert!(rustix::process::geteuid().is_root(), "this test needs root: run scripts/test");
        let folder = tempfile::Builder::new()
            .prefix("imgverify-")
            .permissions(fs::Permissions::from_mode(0o755))
            .tempdir_in("/tmp")
            .unwrap();
        let tools = tools().join(format!("containerd-{}/usr/bin", self.version));
        assert!(tools.exists(), "{} is missing: run scripts/test", tools.display());
        let home = folder.path().join("home");
        let mut command = Command::new("unshare");
        command.args([
            "--mount",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "bash",
            "-c",
            PREPARE,
        ]);
        command.env("TOOLS", tools).env("BUILT", built()).env("PROGRAM", program());
        command.env("HOME", &home);
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(
            BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
            "ready"
        );

        let own = ["containerd", "containerd.sock", "config.toml"].map(|name| home.join(name));
        let [root, socket, config] =
            self.layout.clone().map_or(own, |layout| layout.map(PathBuf::from));
        let node = Node { setup: self, holder, daemon: None, folder, home, root, socket, config };
        let owner = if node.setup.rootless { USER } else { 0 };
        node.sh(&format!("install -d -o {owner} -g {owner} $HOME; {}", node.setup.before))
            .success();
        node
    }
}

/// Where scripts/test unpacks the programs that it does not install.
pub fn tools() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools")
}

/// The folder with the workspace's binaries.
fn built() -> PathBuf {
    let own = std::env::current_exe().unwrap();
    own.ancestors()
        .find(|folder| folder.join("imgverify").is_file())
        .expect("imgverify is not built")
        .into()
}

/// The imgverify under test: the one that `IMGVERIFY` names, or else the workspace's.
pub fn program() -> PathBuf {
    match std::env::var_os("IMGVERIFY") {
        Some(path) => fs::canonicalize(path).expect("IMGVERIFY names no file"),
        None => built().join("imgverify"),
    }
}

pub struct Node {
    pub setup: Setup,
    holder: Child,
    daemon: Option<Child>,
    folder: tempfile::TempDir,
    home: PathBuf,
    pub root: PathBuf,
    pub socket: PathBuf,
    config: PathBuf,
}

impl Node {
    /// A folder for the test's own files, which every user can read.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The home of the daemon's user.
    pub fn home(&self) -> &Path {
        &self.home
    }

    pub fn is_running(&self) -> bool {
        self.daemon.is_some()
    }

    /// A shell command as root in the namespaces. Its arguments are `"$@"`.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        let namespace =
            |option: &str, file: &str| format!("--{option}=/proc/{}/ns/{file}", self.holder.id());
        command.args([
            namespace("mount", "mnt"),
            namespace("net", "net"),
            namespace("pid", "pid_for_children"),
        ]);
        run::isolate(&mut command)
            .args(["bash", "-ec", script, "-"])
            .env("ROOT", &self.root)
            .env("HOME", &self.home)
            .env("USER", "tester");
        command
            .env("PATH", "/run/tools:/run/built:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
            .env_remove("XDG_CACHE_HOME")
            .env_remove("XDG_RUNTIME_DIR");
        command
    }

    pub fn sh(&self, script: &str) -> Ran {
        Ran::of(&mut self.command(script))
    }

    /// The prefix that runs a program as the daemon's user.
    fn as_owner(&self) -> &'static str {
        if self.setup.rootless { AS_USER } else { "" }
    }

    /// The folder with the snapshotter's database.
    pub fn snapshotter_root(&self) -> PathBuf {
        match self.setup.snapshotter {
            "fuse-overlayfs" => self.home.join("fuse"),
            name => self.root.join(format!("io.containerd.snapshotter.v1.{name}")),
        }
    }

    pub fn start(&mut self) {
        let (setup, home) = (&self.setup, self.home.display());
        let disabled = if setup.cri {
            ""
        } else {
            r#""io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime","#
        };
        let mut config = format!(
            "version = 2\nroot = {:?}\nstate = \"/run/containerd\"\ndisabled_plugins = [{disabled} \"io.containerd.internal.v1.opt\"]\n[grpc]\naddress = {:?}\n{}\n",
            self.root, self.socket, setup.config
        );
        let mut daemons = format!(
            "umask {}\nmkdir -p {:?}\necho $$ >$HOME/pid\n",
            setup.umask,
            self.socket.parent().unwrap()
        );
        if setup.snapshotter == "fuse-overlayfs" {
            config += &format!(
                "[proxy_plugins.fuse-overlayfs]\ntype = \"snapshot\"\naddress = \"{home}/fuse.sock\"\n"
            );
            daemons += "rm -f $HOME/fuse.sock\nfuse-overlayfs-proxy $HOME/fuse.sock $HOME/fuse &\necho $! >$HOME/proxy.pid\n";
            daemons += "until [ -S $HOME/fuse.sock ]; do kill -0 $!; sleep 0.02; done\n";
        }
        let limit = if setup.limits_memory { "prlimit --data=1073741824" } else { "" };
        daemons += &format!("exec {limit} containerd --config {:?}\n", self.config);
        fs::write(self.folder().join("daemons.sh"), daemons).unwrap();
        let write_config = format!(
            "{0} mkdir -p {1:?}; {0} tee {2:?}",
            self.as_owner(),
            self.config.parent().unwrap(),
            self.config
        );
        Ran::fed(&mut self.command(&write_config), config.as_bytes()).success();

        let pids = if setup.pid_namespace { "--pidns" } else { "" };
        let rootlesskit = format!(
            "{AS_USER} rootlesskit --state-dir /run/user/{USER}/kit --net host --copy-up /etc --copy-up /run --propagation rslave {pids}"
        );
        let script = format!(
            "exec {} sh -e {:?}",
            if setup.rootless { &rootlesskit } else { "" },
            self.folder().join("daemons.sh")
        );
        let log = fs::File::create(self.folder().join("log")).unwrap();
        self.daemon = Some(
            self.command(&script)
                .envs(setup.environment.iter().copied())
                .stdin(Stdio::null())
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap(),
        );
        wait_for("containerd", || {
            let log = fs::read_to_string(self.folder().join("log")).unwrap();
            assert!(
                self.daemon.as_mut().unwrap().try_wait().unwrap().is_none(),
                "containerd ended:\n{log}"
            );
            log.contains("containerd successfully booted")
        });
    }

    /// Runs a script in the daemon's own namespaces.
    pub fn beside_daemon(&self, script: &str) -> Command {
        let pids = if self.setup.pid_namespace { "-p" } else { "" };
        let enter = format!(
            "{AS_USER} nsenter -U --preserve-credentials -m {pids} -t $(cat /run/user/{USER}/kit/child_pid)"
        );
        let mut command = self.command(&format!(
            r#"exec {} bash -ec "$SCRIPT" - "$@""#,
            if self.setup.rootless { &enter } else { "" }
        ));
        command.env("SCRIPT", script);
        command
    }

    /// Runs `work` while containerd is frozen.
    pub fn while_hung<T>(&self, work: impl FnOnce() -> T) -> T {
        Ran::of(&mut self.beside_daemon("kill -STOP $(cat $HOME/pid)")).success();
        let result = work();
        // nsenter stops when its child does, and passes this on to it.
        let nsenter = rustix::process::Pid::from_child(self.daemon.as_ref().unwrap());
        rustix::process::kill_process(nsenter, rustix::process::Signal::CONT).unwrap();
        result
    }

    /// Runs a garbage collection to its end, after any that is under way.
    pub fn collect_garbage(&self) {
        let lease = unique();
        self.ctr(&["leases", "create", "--id", &lease]).success();
        self.ctr(&["leases", "rm", "--sync", &lease]).success();
    }

    /// Removes the records and the files of blobs.
    pub fn remove_blobs(&self, digests: impl IntoIterator<Item = impl AsRef<str>>) {
        for digest in digests {
            self.ctr(&["content", "rm", digest.as_ref()]).success();
        }
        // ctr removes only the record. The file would go at any later moment.
        self.collect_garbage();
    }

    /// Removes the blobs of the layers.
    pub fn discard_layers(&self) {
        // ctr lists the blobs first, and fails if a collection then takes one of them.
        self.collect_garbage();
        self.ctr(&["content", "prune", "references"]).success();
    }

    /// Stops the daemons. Containers keep running.
    pub fn stop(&mut self) {
        // containerd does not finish a collection before it exits, and half of one leaves directories.
        self.collect_garbage();
        self.kill();
    }

    /// Like [`stop`](Self::stop), for a daemon that cannot or must not collect garbage.
    pub fn kill(&mut self) {
        // With a pid namespace of its own, the shell that sends the signal dies with the daemon.
        Ran::of(
            &mut self.beside_daemon("kill $(cat $HOME/proxy.pid 2>/dev/null) $(cat $HOME/pid)"),
        );
        self.daemon.take().unwrap().wait().unwrap();
    }

    pub fn ctr(&self, arguments: &[&str]) -> Ran {
        let mut command = self.beside_daemon(r#"exec ctr "$@""#);
        command
            .env("CONTAINERD_ADDRESS", &self.socket)
            .env("CONTAINERD_NAMESPACE", "k8s.io")
            .env("CONTAINERD_SNAPSHOTTER", self.setup.snapshotter);
        Ran::of(command.args(arguments))
    }

    /// Imports a file with the real `ctr`, which also unpacks it unless `options` say otherwise.
    pub fn import_file(&self, archive: &Path, options: &[&str]) -> Ran {
        // The transfer service unpacks only for snapshotters that its config names.
        let local = if self.setup.version == "2" { &["--local"][..] } else { &[] };
        self.ctr(&[&["images", "import"], local, options, &[archive.to_str().unwrap()]].concat())
    }

    /// Imports an archive, and returns its file.
    pub fn import(&self, archive: &Archive, options: &[&str]) -> PathBuf {
        let path = archive.save(self.folder(), &format!("{}.tar", unique()));
        self.import_file(&path, options).success();
        path
    }

    /// `ctr run` or `ctr containers create`, with the id `id`.
    pub fn container(
        &self,
        verb: &[&str],
        options: &[&str],
        image: &Image,
        id: &str,
        command: &[&str],
    ) -> Ran {
        // No cgroup of the machine is touched.
        let cgroups =
            if verb[0] == "run" { &["--cgroup", "", "--cpu-shares", "0"][..] } else { &[] };
        self.ctr(&[verb, cgroups, options, &[&image.name, id], command].concat())
    }

    /// Runs an image's own command under runc. All that the container prints is in `stdout`.
    pub fn run(&self, image: &Image, options: &[&str]) -> Ran {
        // ctr's FIFOs and a file:// log can lose the output of a container that ends at once. The
        // shim waits for a logging binary, which gets stdout and stderr as descriptors 3 and 4,
        // and closes 5 when it is ready.
        const LOGGER: &str = r#"trap '' TERM; exec 5>&- >>"$0.log"; cat <&3 & cat <&4; wait"#;
        let id = unique();
        let logger = self.home.join(&id);
        fs::write(&logger, LOGGER).unwrap();
        let log = self.home.join(format!("{id}.log"));
        let uri = format!("binary:///bin/sh?{}", logger.display());
        let mut ran = self.container(&["run", "--rm", "--log-uri", &uri], options, image, &id, &[]);
        ran.stdout += &fs::read_to_string(log).unwrap_or_default();
        ran
    }

    /// Runs imgverify in the namespaces as the daemon's user, from outside any user namespace.
    pub fn imgverify(&self, arguments: &[&str]) -> Ran {
        Ran::of(
            self.command(&format!(r#"exec {} imgverify "$@""#, self.as_owner())).args(arguments),
        )
    }

    /// `imgverify COMMAND --format json` on this node: through its socket, or on its root once it is stopped.
    pub fn json_command(&self, command: &str, options: &[&str]) -> Command {
        let (socket, root, proxy) =
            (self.socket.to_str().unwrap(), self.root.to_str().unwrap(), self.snapshotter_root());
        let (user, target) = match &self.daemon {
            Some(_) => (self.as_owner(), vec!["--address", socket]),
            None if self.setup.snapshotter == "fuse-overlayfs" => {
                ("", vec!["--root", root, "--snapshotter-root", proxy.to_str().unwrap()])
            }
            None => ("", vec!["--root", root]),
        };
        let mut process = self.command(&format!(r#"exec {user} imgverify "$@""#));
        process.args([command, "--format", "json"]).args(target).args(options);
        process
    }

    pub fn verify(&self, options: &[&str]) -> Ran {
        Ran::of(&mut self.json_command("node", options))
    }

    pub fn repair(&self, options: &[&str]) -> Ran {
        Ran::of(&mut self.json_command("repair", options))
    }

    /// The oldest snapshot directory that has `path`.
    pub fn snapshot_with(&self, path: &str) -> PathBuf {
        let snapshots = self.snapshotter_root().join("snapshots");
        let inner = if ["native", "btrfs"].contains(&self.setup.snapshotter) { "" } else { "/fs" };
        let script = format!(
            "for id in $(ls {snapshots:?} | sort -n); do if [ -e {snapshots:?}/$id{inner}/{path} ]; then echo -n $id; exit; fi; done; exit 1"
        );
        snapshots.join(self.sh(&script).success().stdout + inner)
    }

    /// Makes meta.db claim version 5 of its schema, so that imgverify refuses to rebuild it.
    pub fn claim_later_schema(&self) {
        let path = self.root.join("io.containerd.metadata.v1.bolt/meta.db");
        let path = format!("/proc/{}/root{}", self.holder.id(), path.display());
        let mut file = std::fs::read(&path).unwrap();
        for at in 0..file.len() - 8 {
            // The number is a zigzag varint.
            if file[at..at + 8] == *b"version\x08" {
                file[at + 7] = 10;
            }
        }
        std::fs::write(path, file).unwrap();
    }

    pub fn blob(&self, digest: &str) -> PathBuf {
        self.root.join("io.containerd.content.v1.content/blobs").join(digest.replace(':', "/"))
    }
}

/// A name that no other test of any process has.
pub fn unique() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("imgverify-test-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

impl Drop for Node {
    fn drop(&mut self) {
        // runc makes cgroups even when it is asked for none, and only it removes them.
        self.sh("for state in /run/containerd/runc/*/*; do runc --root ${state%/*} delete --force ${state##*/}; done");
        drop(self.holder.stdin.take());
        for process in self.daemon.iter_mut().chain([&mut self.holder]) {
            let _ = process.wait();
        }
    }
}
