//! What a container's record and CRI's status file say about it.

use std::{
    io::Read,
    ops::Bound,
    path::{Path, PathBuf},
    sync::Arc,
};

use imgverify_engine::{fs::disk, oci::name, report::Container};
use imgverify_start::{
    Capabilities, Environment, Identity, Mount, Source, Text, User, Volume, Workload,
};
use serde_json::Value;

use crate::inventory::{
    details::{Details, Exit, StartError},
    records::{ContainerRecord, CriKind, Namespace, Time},
};

pub(super) const KIND_LABEL: &str = "io.cri-containerd.kind";

fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn strings(value: &Value) -> Vec<String> {
    items(value).filter_map(Value::as_str).map(String::from).collect()
}

/// How a report names the container `id`, whose labels `label` looks up.
pub(crate) fn label(
    namespace: &str,
    id: &str,
    label: impl Fn(&str) -> Option<String>,
) -> Arc<Container> {
    let mut container = Container::default();
    container.id = Some(id.into());
    container.name = label("io.kubernetes.container.name").or(label("nerdctl/name"));
    container.pod = label("io.kubernetes.pod.name");
    container.namespace = label("io.kubernetes.pod.namespace").or(Some(namespace.into()));
    container.pod_uid = label("io.kubernetes.pod.uid");
    container.into()
}

pub(super) fn cri_kind(label: impl Fn(&str) -> Option<String>) -> Option<CriKind> {
    match &*label(KIND_LABEL)? {
        "sandbox" => Some(CriKind::Sandbox),
        _ => Some(CriKind::Container),
    }
}

impl Details {
    pub(crate) fn read(root: &Path, record: &ContainerRecord) -> Self {
        let (spec, cri) = (json(&record.spec), json(&record.cri));
        let status = match &record.docker {
            Some(docker) => json(docker.status.as_bytes()),
            None => status(root, &record.id),
        };
        let docker_image = record.docker.as_ref().map(|docker| docker.image_id);
        let at = |field: &str| status[field].as_i64().filter(|time| *time != 0).map(Time::from);
        let mut label = record.label.clone();
        let process = &spec["process"];
        let start_error =
            StartError::read(&status, &strings(&process["args"]), &strings(&process["env"]));
        if let Some(error) = &start_error {
            Arc::make_mut(&mut label).error = Some(error.text.clone());
        }
        Self {
            spec: record.spec.clone(),
            runtime: record.runtime.clone(),
            binds: binds(&spec),
            start_error,
            exit: exit(&status),
            image_id: cri["Metadata"]["ImageRef"]
                .as_str()
                .and_then(name::image_id)
                .or(docker_image),
            is_sandbox: record.cri_kind == Some(CriKind::Sandbox),
            remapped: items(&spec["linux"]["uidMappings"]).next().is_some(),
            // Zero values are left out.
            attempt: cri["Metadata"]["Config"]["metadata"]["attempt"].as_u64().unwrap_or(0),
            created: at("CreatedAt").unwrap_or(record.created),
            finished: at("FinishedAt").unwrap_or(0),
            label,
        }
    }

    /// Absent if the spec has no process.
    pub(crate) fn workload(&self) -> Option<Workload> {
        workload(&json(&self.spec), &self.runtime)
    }
}

/// CRI's own folder for a container. Other containers have none.
pub(super) fn cri_folder(root: &Path, id: &str) -> Option<PathBuf> {
    let is_name = !id.contains('/') && id != "..";
    is_name.then(|| root.join("io.containerd.grpc.v1.cri/containers").join(id))
}

pub(super) fn status(root: &Path, id: &str) -> Value {
    let mut bytes = Vec::new();
    if let Some(folder) = cri_folder(root, id) {
        let path = folder.join("status");
        let _ =
            disk::open_regular(&path).and_then(|file| file.take(1 << 20).read_to_end(&mut bytes));
    }
    json(&bytes)
}

fn workload(spec: &Value, runtime: &str) -> Option<Workload> {
    let process = spec.get("process").filter(|process| process.is_object())?;
    let id = |value: &Value| value.as_u64().and_then(|id| id.try_into().ok()).unwrap_or(0);
    let user = &process["user"];
    let identity = Identity {
        uid: id(&user["uid"]),
        gid: id(&user["gid"]),
        groups: items(&user["additionalGids"]).map(id).collect(),
    };
    let user = match user["username"].as_str() {
        Some(name) if user.get("uid").is_none() => {
            User::Spelled { user: name.into(), groups: identity.groups, image_groups: true }
        }
        _ => User::Resolved(identity),
    };
    let arguments = strings(&process["args"]).into_iter().map(Text::from).collect();
    let mut environment = Environment::default();
    environment.extend(&strings(&process["env"]));
    let cwd = process["cwd"].as_str().unwrap_or("/");
    let mut workload = Workload::bare(arguments, environment, cwd, user);

    let set = |name: &str| {
        let names = strings(&process["capabilities"][name]);
        Capabilities::named(names.iter().map(|name| name.trim_start_matches("CAP_")))
    };
    workload.effective = set("effective");
    workload.bounding = set("bounding");
    workload.ambient = set("ambient");
    workload.no_new_privileges = process["noNewPrivileges"] == true;
    workload.read_only_root = spec["root"]["readonly"] == true;
    workload.mounts = items(&spec["mounts"]).map(mount).collect();
    // crun runs WebAssembly when an annotation asks for it.
    let asks_for_wasm = spec["annotations"]
        .as_object()
        .is_some_and(|all| all.contains_key("module.wasm.image/variant"));
    if asks_for_wasm {
        workload.runtime = Some("crun".into());
    } else if !runtime.is_empty() && !runtime.contains("runc") {
        workload.runtime = Some(runtime.into());
    }
    Some(workload)
}

fn has_option(mount: &Value, name: &str) -> bool {
    items(&mount["options"]).any(|option| option == name)
}

fn mount(spec: &Value) -> Mount {
    let destination = spec["destination"].as_str().unwrap_or("/dev");
    let mut mount = Mount::unknown(destination);
    // runc fills /dev, and a tmpfs with tmpcopyup starts with what it covers.
    if spec["type"] == "tmpfs" && destination != "/dev" && !has_option(spec, "tmpcopyup") {
        mount.source = Source::Known(Volume::empty());
    }
    mount.read_only = has_option(spec, "ro");
    mount.no_exec = has_option(spec, "noexec");
    mount
}

/// The source of each bind mount, with its place among the mounts.
fn binds(spec: &Value) -> Vec<(usize, PathBuf)> {
    let mut binds = Vec::new();
    for (index, mount) in items(&spec["mounts"]).enumerate() {
        let is_bind =
            mount["type"] == "bind" || has_option(mount, "bind") || has_option(mount, "rbind");
        if is_bind
            && let Some(source) = mount["source"].as_str().filter(|source| source.starts_with('/'))
        {
            binds.push((index, source.into()));
        }
    }
    binds
}

/// The snapshotters and keys of the snapshots that a container has as volumes. Both CRI and
/// `ctr images mount` name such a snapshot after the path where they mount it.
pub fn volume_snapshots<'a>(
    namespace: &'a Namespace,
    record: &ContainerRecord,
) -> Vec<(&'a str, &'a str)> {
    let mut found = Vec::new();
    for (snapshotter, snapshots) in &namespace.snapshots {
        let mut paths = snapshots.range::<str, _>((Bound::Included("/"), Bound::Excluded("0")));
        if paths.next().is_none() {
            continue;
        }
        for (_, source) in binds(&json(&record.spec)) {
            for folder in source.ancestors().filter_map(Path::to_str) {
                if let Some((key, _)) = snapshots.get_key_value(folder) {
                    found.push((snapshotter.as_str(), &**key));
                }
            }
        }
    }
    found
}

pub(super) fn exit(status: &Value) -> Exit {
    if status["Reason"] == "StartError" {
        return Exit::Failed;
    }
    if status["FinishedAt"].as_i64().unwrap_or(0) == 0 {
        return Exit::NotYet;
    }
    // Zero values are left out.
    match status["ExitCode"].as_i64().unwrap_or(0) {
        0 => Exit::Succeeded,
        1..=127 => Exit::Failed,
        _ => Exit::Stopped,
    }
}
