//! What dockerd knows and containerd does not: its containers' names, and those that do not run.
//!
//! dockerd has a containerd record only while a container runs, and leaves the snapshot out of it.
//! The rest is in `containers/ID` below Docker's own root.

use std::{
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use imgverify_engine::{Digest, fs::disk, oci::name, report};
use imgverify_start::Capabilities;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::inventory::{
    Inventory, SnapshotId,
    records::{ContainerRecord, DockerRecord, Namespace, SnapshotRecord},
};

pub(super) const NAMESPACE: &str = "moby";

const DEFAULT_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A container's files are a few kilobytes.
const MOST_JSON: u64 = 16 << 20;

/// `config.v2.json`. Go writes an empty list as null.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Container {
    name: String,
    created: Option<jiff::Timestamp>,
    /// The digest of the image's index or manifest, which Docker calls its id.
    image: String,
    driver: String,
    path: String,
    args: Option<Vec<String>>,
    config: Config,
    state: State,
    mount_points: Option<Map<String, Value>>,
    no_new_privileges: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
    image: String,
    user: String,
    env: Option<Vec<String>>,
    working_dir: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct State {
    /// Set first when a container is removed.
    dead: bool,
    error: String,
    exit_code: i64,
    finished_at: Option<jiff::Timestamp>,
}

/// `hostconfig.json`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HostConfig {
    runtime: String,
    privileged: bool,
    cap_add: Option<Vec<String>>,
    cap_drop: Option<Vec<String>>,
    group_add: Option<Vec<String>>,
    tmpfs: Option<Map<String, Value>>,
}

/// Whether dockerd manages the images and containers of `namespace`.
pub(crate) fn owns(namespace: &str) -> bool {
    namespace == NAMESPACE
}

/// The id of the container that a snapshot or a lease with this name belongs to.
pub(super) fn container_of(name: &str) -> Option<&str> {
    let id = name.strip_suffix("-init").unwrap_or(name);
    Digest::from_hex(id.as_bytes()).map(|_| id)
}

/// `docker commit` and the legacy builder unpack a layer on the container's `ID-init` snapshot,
/// which has the mount points that Docker adds, and lies on the layer below.
pub(crate) fn init_snapshot_below(
    inventory: &Inventory,
    id: SnapshotId,
) -> Option<&Arc<SnapshotRecord>> {
    let snapshot = &inventory.snapshots[id];
    if !snapshot.record.parent.ends_with("-init") {
        return None;
    }
    let namespace = inventory.namespace(&snapshot.namespace);
    let init = namespace.snapshot(&inventory.snapshotter_of(id).name, &snapshot.record.parent)?;
    let below = snapshot.parent.map(|parent| inventory.snapshots[parent].chain_id.to_string());
    (*init.parent == *below.unwrap_or_default()).then_some(init)
}

/// The containers below Docker's root, as containerd would record them.
pub(crate) fn containers(docker_root: &Path) -> Vec<ContainerRecord> {
    let Ok(entries) = docker_root.join("containers").read_dir() else { return Vec::new() };
    let mut records: Vec<_> = entries.flatten().filter_map(|entry| record(&entry.path())).collect();
    records.sort_by(|one, other| one.id.cmp(&other.id));
    records
}

/// Adds Docker's `containers` to its namespace. One that runs keeps the spec that it runs with.
pub(crate) fn add_containers(namespace: &mut Namespace, containers: Vec<ContainerRecord>) {
    for mut container in containers {
        // A container of a classic graph driver has no snapshot.
        if !namespace.snapshots.contains_key(&container.snapshotter) {
            continue;
        }
        match namespace.containers.iter_mut().find(|running| running.id == container.id) {
            Some(running) => {
                container.spec = std::mem::take(&mut running.spec);
                container.runtime = std::mem::take(&mut running.runtime);
                *running = container;
            }
            None => namespace.containers.push(container),
        }
    }
}

/// A graph driver of Docker's own, in which containerd has no part.
#[derive(Clone, Debug)]
pub struct ClassicStore {
    driver: String,
    pub(crate) folder: PathBuf,
}

impl ClassicStore {
    pub(crate) const FIX: &str = "check the output of docker save with imgverify airgap, or turn on containerd-snapshotter in daemon.json";

    /// One that holds images.
    pub(crate) fn find(docker_root: &Path) -> Option<Self> {
        for entry in docker_root.join("image").read_dir().ok()?.flatten() {
            let driver = entry.file_name().to_string_lossy().into_owned();
            if let Ok(mut images) = entry.path().join("imagedb/content/sha256").read_dir()
                && images.next().is_some()
            {
                return Some(Self { folder: docker_root.join(&driver), driver });
            }
        }
        None
    }

    pub(crate) fn message(&self) -> String {
        format!(
            "Docker keeps its images in the classic {} driver, which is not supported",
            self.driver
        )
    }
}

/// The files of containers that dockerd cannot load, and that [`containers`] leaves out.
pub(crate) fn unread_containers(docker_root: &Path) -> Vec<PathBuf> {
    let mut unread = Vec::new();
    for entry in docker_root.join("containers").read_dir().into_iter().flatten().flatten() {
        let (config, host) =
            (entry.path().join("config.v2.json"), entry.path().join("hostconfig.json"));
        // dockerd writes each by a rename, so only an absent one is normal for a moment.
        if read_json::<Container>(&config).is_none() && config.exists() {
            unread.push(config);
        } else if read_json::<HostConfig>(&host).is_none() && host.exists() {
            unread.push(host);
        }
    }
    unread.sort();
    unread
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let mut bytes = Vec::new();
    disk::open_regular(path).ok()?.take(MOST_JSON).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

fn record(folder: &Path) -> Option<ContainerRecord> {
    let id = folder.file_name()?.to_str()?;
    let container: Container = read_json(&folder.join("config.v2.json"))?;
    let host: HostConfig = read_json(&folder.join("hostconfig.json"))?;
    if container.state.dead {
        return None;
    }
    let image: Digest = container.image.parse().ok()?;
    // `docker run` also takes an id, or the start of one.
    let typed = &container.config.image;
    let by_id = image.hex().starts_with(typed.trim_start_matches("sha256:"));
    // Docker's users know no namespace.
    let mut label = report::Container::default();
    label.id = Some(id.into());
    label.name = Some(container.name.trim_start_matches('/').into());
    let status = status(&container.state, folder).to_string();
    Some(ContainerRecord {
        id: id.into(),
        image: if by_id { image.to_string() } else { name::normalise(typed) },
        snapshotter: container.driver.clone(),
        snapshot_key: id.into(),
        label: label.into(),
        cri_kind: None,
        runtime: host.runtime.clone(),
        spec: spec(&container, &host).to_string().into_bytes().into(),
        cri: Vec::new(),
        docker: Some(DockerRecord { image_id: image, status }.into()),
        created: container.created.map_or(0, |time| time.as_nanosecond()),
    })
}

fn status(state: &State, folder: &Path) -> Value {
    if state.error.is_empty() {
        // A container that has not ended has the year 1.
        let finished = state.finished_at.map_or(0, |time| time.as_nanosecond().max(0));
        return json!({"FinishedAt": i64::try_from(finished).unwrap_or(0), "ExitCode": state.exit_code});
    }
    // A start that fails gets no time, but is the last thing to have written the file.
    let written = folder.join("config.v2.json").metadata().map_or(0, |file| {
        file.mtime().saturating_mul(1_000_000_000).saturating_add(file.mtime_nsec())
    });
    let message = state.error.trim_start_matches("failed to create task for container: ");
    json!({"Reason": "StartError", "Message": message, "FinishedAt": written})
}

/// The parts of the runtime spec that dockerd would make. The user is still to be looked up.
fn spec(container: &Container, host: &HostConfig) -> Value {
    let mut args = vec![container.path.clone()];
    args.extend(container.args.iter().flatten().cloned());
    let mut env = vec![DEFAULT_PATH.to_owned()];
    env.extend(container.config.env.iter().flatten().cloned());
    let working_dir = &container.config.working_dir;
    let capabilities: Vec<_> = capabilities(host).names().collect();
    let groups: Vec<u32> =
        host.group_add.iter().flatten().filter_map(|id| id.parse().ok()).collect();

    let mut mounts = Vec::new();
    for destination in ["/proc", "/dev", "/sys"] {
        mounts.push(json!({"destination": destination}));
    }
    for destination in host.tmpfs.iter().flat_map(Map::keys) {
        mounts.push(json!({"destination": destination, "type": "tmpfs"}));
    }
    for (destination, mount) in container.mount_points.iter().flatten() {
        let kind = if mount["Type"] == "tmpfs" { "tmpfs" } else { "bind" };
        let mut source = mount["Source"].as_str().unwrap_or_default().to_owned();
        if let Some(subpath) = mount["Spec"]["VolumeOptions"]["Subpath"].as_str() {
            source = format!("{source}/{subpath}");
        }
        mounts.push(json!({"destination": destination, "type": kind, "source": source}));
    }
    json!({
        "process": {
            "args": args,
            "env": env,
            "user": {"username": container.config.user, "additionalGids": groups},
            "cwd": if working_dir.is_empty() { "/" } else { working_dir },
            "capabilities": {"bounding": capabilities, "effective": capabilities},
            "noNewPrivileges": container.no_new_privileges,
        },
        "mounts": mounts,
    })
}

fn capabilities(host: &HostConfig) -> Capabilities {
    let names_all = |names: &Option<Vec<String>>| {
        names.iter().flatten().any(|name| name.eq_ignore_ascii_case("ALL"))
    };
    let set = |names: &Option<Vec<String>>| {
        Capabilities::named(names.iter().flatten().map(|name| name.trim_start_matches("CAP_"))).0
    };
    let (added, dropped) = (set(&host.cap_add), set(&host.cap_drop));
    if host.privileged {
        Capabilities::ALL
    } else if names_all(&host.cap_add) {
        Capabilities(Capabilities::ALL.0 & !dropped)
    } else if names_all(&host.cap_drop) {
        Capabilities(added)
    } else {
        Capabilities(Capabilities::runtime_default().0 & !dropped | added)
    }
}
