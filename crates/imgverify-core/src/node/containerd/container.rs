//! What a container's record and CRI's status file say about it.

use std::{io::Read, path::Path};

use serde_json::Value;

use super::records::{ContainerRecord, Time};
use crate::{
    Digest, name,
    node::disk,
    report::Container,
    start::{
        Capabilities, Environment, Identity, Mount, Purpose, Source, Text, User, Volume, Workload,
    },
};

/// Shorter values are too common in an error text to be secrets.
const SECRET_LENGTH: usize = 5;

/// A container, decoded. It holds arguments and variables, so there is no `Debug`.
pub(crate) struct Details {
    pub(crate) label: Container,
    /// Absent if the spec has no process.
    pub(crate) workload: Option<Workload>,
    /// The image id that CRI resolved when it created the container.
    pub(crate) image_id: Option<Digest>,
    pub(crate) is_sandbox: bool,
    /// Whether it has a user namespace of its own, so that its snapshot has shifted owners.
    pub(crate) remapped: bool,
    /// The pod's uid and the container's name, which the attempts of one container share.
    pub(crate) slot: Option<(String, String)>,
    pub(crate) attempt: u64,
    pub(crate) created: Time,
    /// Whether CRI says that it has started and not ended.
    pub(crate) running: bool,
}

fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn strings(value: &Value) -> Vec<String> {
    items(value).filter_map(Value::as_str).map(String::from).collect()
}

/// How a report names the container.
pub(crate) fn label(namespace: &str, record: &ContainerRecord) -> Container {
    let label = |name: &str| record.labels.get(name).cloned();
    Container {
        id: Some(record.id.clone()),
        name: label("io.kubernetes.container.name").or(label("nerdctl/name")),
        pod: label("io.kubernetes.pod.name"),
        namespace: label("io.kubernetes.pod.namespace").or(Some(namespace.into())),
        pod_uid: label("io.kubernetes.pod.uid"),
        ..Container::default()
    }
}

impl Details {
    pub(crate) fn read(root: &Path, namespace: &str, record: &ContainerRecord) -> Self {
        let (spec, cri) = (json(&record.spec), json(&record.cri));
        let status = status(root, &record.id);
        let at = |field: &str| status[field].as_i64().filter(|time| *time != 0).map(Time::from);
        let mut label = label(namespace, record);
        label.error = status["Message"]
            .as_str()
            .filter(|_| status["Reason"] == "StartError")
            .map(|text| redact(text, &spec["process"]));
        Self {
            workload: workload(&spec),
            image_id: cri["Metadata"]["ImageRef"].as_str().and_then(name::image_id),
            is_sandbox: record
                .labels
                .get("io.cri-containerd.kind")
                .is_some_and(|kind| kind == "sandbox"),
            remapped: items(&spec["linux"]["uidMappings"]).next().is_some(),
            slot: record.labels.get("io.kubernetes.pod.uid").cloned().zip(label.name.clone()),
            // Zero values are left out.
            attempt: cri["Metadata"]["Config"]["metadata"]["attempt"].as_u64().unwrap_or(0),
            created: at("CreatedAt").unwrap_or(record.created),
            running: at("StartedAt").is_some() && at("FinishedAt").is_none(),
            label,
        }
    }
}

/// CRI keeps a container's state in a file of its own. Other containers have none.
fn status(root: &Path, id: &str) -> Value {
    let mut bytes = Vec::new();
    if !id.contains('/') && id != ".." {
        let path = root.join("io.containerd.grpc.v1.cri/containers").join(id).join("status");
        let _ =
            disk::open_regular(&path).and_then(|file| file.take(1 << 20).read_to_end(&mut bytes));
    }
    json(&bytes)
}

/// Takes environment values and later arguments out of an error that the runtime wrote.
fn redact(message: &str, process: &Value) -> String {
    let (args, env) = (strings(&process["args"]), strings(&process["env"]));
    let values =
        env.iter().map(|entry| entry.split_once('=').map_or(&entry[..], |(_, value)| value));
    let mut secrets: Vec<_> = values
        .chain(args.iter().skip(1).map(String::as_str))
        .filter(|text| text.len() >= SECRET_LENGTH)
        .collect();
    secrets.retain(|secret| !args.first().is_some_and(|command| command.contains(secret)));
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    // runc quotes a whole entry that it rejects, with escapes that no value would match.
    let message = match message.find("invalid environment variable") {
        Some(start) => format!("{}invalid environment variable", &message[..start]),
        None => message.into(),
    };
    secrets.into_iter().fold(message, |message, secret| message.replace(secret, "[redacted]"))
}

fn workload(spec: &Value) -> Option<Workload> {
    let process = spec.get("process").filter(|process| process.is_object())?;
    let id = |value: &Value| value.as_u64().and_then(|id| id.try_into().ok()).unwrap_or(0);
    let user = &process["user"];
    let identity = Identity {
        uid: id(&user["uid"]),
        gid: id(&user["gid"]),
        groups: items(&user["additionalGids"]).map(id).collect(),
    };
    let arguments = strings(&process["args"]).into_iter().map(Text::from).collect();
    let mut environment = Environment::default();
    environment.extend(&strings(&process["env"]));
    let cwd = process["cwd"].as_str().unwrap_or("/");
    let mut workload = Workload::bare(arguments, environment, cwd, User::Resolved(identity));
    let set = |name: &str| {
        Capabilities::named(
            strings(&process["capabilities"][name])
                .iter()
                .map(|name| name.trim_start_matches("CAP_")),
        )
    };
    (workload.effective, workload.bounding, workload.ambient) =
        (set("effective"), set("bounding"), set("ambient"));
    workload.no_new_privileges = process["noNewPrivileges"] == true;
    let mount = |mount: &Value| {
        let destination: String = mount["destination"].as_str()?.into();
        // runc fills /dev, and a tmpfs with tmpcopyup starts with what it covers.
        let empty = mount["type"] == "tmpfs"
            && destination != "/dev"
            && !items(&mount["options"]).any(|option| option == "tmpcopyup");
        let source = if empty { Source::Known(Volume::empty()) } else { Source::Unknown };
        Some(Mount::new(&destination, source, Purpose::Runtime))
    };
    workload.mounts = items(&spec["mounts"]).filter_map(mount).collect();
    Some(workload)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recorded_error_loses_its_secrets() {
        let process = serde_json::json!({"args": ["entry", "--key=opensesame"], "env": ["TOKEN=hunter22", "APP=entry"]});
        assert_eq!(
            redact(r#"exec: "entry": hunter22 --key=opensesame"#, &process),
            r#"exec: "entry": [redacted] [redacted]"#
        );
        assert_eq!(
            redact(r#"init: invalid environment variable "A=b\x00c""#, &process),
            "init: invalid environment variable"
        );
    }
}
