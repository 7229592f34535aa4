//! The one description of a process to start, whether it comes from an image config, a container
//! record or a Kubernetes manifest.

pub(crate) mod arguments;
pub(crate) mod environment;
pub(crate) mod provenance;
pub(crate) mod text;
pub(crate) mod volume;

use std::fmt;

use imgverify_engine::{fs::path, oci::image::Process};

use self::{
    environment::{Environment, Unlisted},
    text::Text,
    volume::Mount,
};
use crate::kernel::capabilities::Capabilities;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What every runtime mounts.
const RUNTIME_MOUNTS: [&str; 3] = ["/proc", "/dev", "/sys"];

/// Who runs the process.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum User {
    /// To be looked up in the image.
    Spelled {
        /// `user`, `uid`, `user:group` and so on; empty for root.
        user: String,
        /// More groups, from the pod.
        groups: Vec<u32>,
        /// Whether `/etc/group` adds supplementary groups.
        image_groups: bool,
    },
    /// Already resolved, as in a container's spec.
    Resolved(Identity),
}

/// A user and its groups.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// What a pod sets in place of the image's config.
#[derive(Clone, Default)]
pub struct Overrides {
    /// Replaces Entrypoint, and drops Cmd.
    pub command: Vec<Text>,
    /// Replaces Cmd.
    pub args: Vec<Text>,
    /// Replaces WorkingDir, unless it is empty.
    pub working_dir: String,
}

/// When kubelet runs a command beside the container's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Occasion {
    Startup,
    Liveness,
    Readiness,
    PostStart,
    PreStop,
}

impl fmt::Display for Occasion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Startup => "startup probe",
            Self::Liveness => "liveness probe",
            Self::Readiness => "readiness probe",
            Self::PostStart => "postStart hook",
            Self::PreStop => "preStop hook",
        })
    }
}

/// An exec probe or a lifecycle hook.
#[derive(Clone, Hash)]
pub struct Probe {
    pub occasion: Occasion,
    /// The command and its arguments.
    pub arguments: Vec<Text>,
}

/// A process to start. It has no `Debug`, so that no argument or variable can reach a log.
#[derive(Clone)]
pub struct Workload {
    /// The command and its arguments.
    pub arguments: Vec<Text>,
    pub environment: Environment,
    pub(crate) working_dir: String,
    pub user: User,
    /// The effective set while runc looks the command up.
    pub effective: Capabilities,
    pub bounding: Capabilities,
    pub ambient: Capabilities,
    /// Whether setuid bits are ignored.
    pub no_new_privileges: bool,
    /// The highest id that its user namespace maps, if it has one of its own.
    pub highest_id: Option<u32>,
    /// What is mounted over the image, in the order in which runc mounts it.
    pub mounts: Vec<Mount>,
    /// The folders of the image's `VOLUME`s, which some runtimes make and mount.
    pub(crate) image_volumes: Vec<Vec<u8>>,
    pub read_only_root: bool,
    /// The commands that kubelet runs in the container.
    pub probes: Vec<Probe>,
    /// The runtime class or containerd runtime, if one is named.
    pub runtime: Option<String>,
    /// Whether to find out when the files that the start depends on last changed.
    pub asks_for_change_time: bool,
}

impl Workload {
    /// The process as CRI builds it, with the image's user and the default capabilities.
    pub fn new(image: &Process, pod: &Overrides) -> Self {
        let mut arguments = pod.command.clone();
        if pod.command.is_empty() && image.has_entrypoint() {
            arguments.extend(image.entrypoint.iter().map(|word| Text::from(word.as_str())));
        }
        arguments.extend_from_slice(&pod.args);
        if pod.command.is_empty() && pod.args.is_empty() {
            arguments.extend(image.cmd.iter().map(|word| Text::from(word.as_str())));
        }

        let mut environment = Environment::default();
        environment.unlisted = Unlisted::Services;
        environment.export("PATH", DEFAULT_PATH.into());
        environment.export("HOSTNAME", Text::unknown());
        environment.extend(&image.env);

        let working_dir = match (pod.working_dir.as_str(), image.working_dir.as_str()) {
            ("", "") => "/",
            ("", of_image) => of_image,
            (of_pod, _) => of_pod,
        };
        let user =
            User::Spelled { user: image.user.clone(), groups: Vec::new(), image_groups: true };
        let mut workload = Self::bare(arguments, environment, working_dir, user);
        workload.mounts = RUNTIME_MOUNTS.map(Mount::unknown).into();
        workload.image_volumes = image
            .volumes
            .keys()
            .map(|folder| path::rooted(folder.to_ascii_lowercase().as_bytes()))
            .collect();
        workload.with_capabilities(Capabilities::runtime_default())
    }

    /// The cost, in bytes, of [`Self::new`] for `image`.
    pub fn cost_of_new(image: &Process) -> usize {
        let texts =
            image.env.iter().chain(&image.entrypoint).chain(&image.cmd).chain(image.volumes.keys());
        texts.map(|text| 32 + text.len() / 16).sum()
    }

    /// A process with no capabilities and no mounts.
    pub fn bare(
        arguments: Vec<Text>,
        environment: Environment,
        working_dir: &str,
        user: User,
    ) -> Self {
        let none = Capabilities::default();
        Self {
            arguments,
            environment,
            working_dir: working_dir.into(),
            user,
            effective: none,
            bounding: none,
            ambient: none,
            no_new_privileges: false,
            highest_id: None,
            mounts: Vec::new(),
            image_volumes: Vec::new(),
            read_only_root: false,
            probes: Vec::new(),
            runtime: None,
            asks_for_change_time: false,
        }
    }

    /// Replaces the effective and bounding sets.
    #[must_use]
    pub fn with_capabilities(self, set: Capabilities) -> Self {
        Self { effective: set, bounding: set, ..self }
    }

    /// The cost, in bytes, of going through all of it once.
    pub(crate) fn weight(&self) -> usize {
        let of_probes = self.probes.iter().flat_map(|probe| &probe.arguments);
        let arguments: usize = self.arguments.iter().chain(of_probes).map(Text::weight).sum();
        let variables: usize = self.environment.values().map(|value| 8 + value.len() / 16).sum();
        let mounts: usize = self.mounts.iter().map(|mount| 64 + mount.destination.len()).sum();
        let volumes: usize = self.image_volumes.iter().map(|folder| 16 + folder.len()).sum();
        arguments + variables + mounts + volumes + self.working_dir.len()
    }

    /// Whether the runtime has the name of a WebAssembly shim, which starts no Linux program.
    pub(crate) fn runs_webassembly(&self) -> bool {
        let Some(runtime) = &self.runtime else { return false };
        let mut words = runtime.split(|c: char| !c.is_ascii_alphanumeric());
        words.any(|word| {
            word.starts_with("wasm") || ["spin", "slight", "lunatic", "wws", "wamr"].contains(&word)
        })
    }
}
