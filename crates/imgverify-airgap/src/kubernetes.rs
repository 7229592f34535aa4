//! The containers in rendered Kubernetes manifests, and what kubelet makes of them.

use std::{
    collections::HashSet,
    fmt,
    path::{Path, PathBuf},
};

use imgverify_core::{
    Code, Result, error,
    image::Process,
    list,
    name::Reference,
    report::{Container, Draft},
    start::{Capabilities, Mount, Overrides, User, Workload},
    text,
};
use serde_json::Value;

const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];
/// In these every container needs an image. A custom resource may hold a patch that has none.
const WORKLOAD_KINDS: [&str; 8] = [
    "Pod",
    "Deployment",
    "DaemonSet",
    "StatefulSet",
    "ReplicaSet",
    "ReplicationController",
    "Job",
    "CronJob",
];

/// The workloads in Kubernetes YAML or JSON.
#[derive(Clone)]
pub struct Manifests {
    pub(crate) source: String,
    pub(crate) containers: Vec<PodContainer>,
    /// The images that pods mount as volumes.
    pub(crate) volumes: Vec<(Container, String)>,
}

impl fmt::Debug for Manifests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The containers hold environment values.
        f.debug_struct("Manifests").field("source", &self.source).finish_non_exhaustive()
    }
}

impl Manifests {
    /// Reads a file, or every `.yaml`, `.yml` and `.json` file below a folder. Any object that
    /// holds a pod template counts, in Lists and custom resources too.
    ///
    /// # Errors
    /// If a file cannot be read or is not YAML.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let top = path.as_ref();
        let source = top.display().to_string();
        let mut manifests = Self { source, containers: Vec::new(), volumes: Vec::new() };
        match top.is_dir() {
            true => manifests.add_folder(top, &mut HashSet::new()),
            false => manifests.add_file(top),
        }
        .map(|()| manifests)
    }

    /// Follows each link to a folder once, so that a loop of them ends.
    fn add_folder(&mut self, top: &Path, seen: &mut HashSet<PathBuf>) -> Result<()> {
        if !seen.insert(top.canonicalize().map_err(error::reading(top))?) {
            return Ok(());
        }
        for entry in walkdir::WalkDir::new(top).min_depth(1).max_depth(1).sort_by_file_name() {
            let path = entry.map_err(error::reading(top))?.into_path();
            let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
            if path.is_dir() {
                self.add_folder(&path, seen)?;
            } else if ["yaml", "yml", "json"].iter().any(|known| extension == *known)
                && (path.is_file() || !path.exists())
            {
                self.add_file(&path)?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let yaml = list::read_text(path)?;
        let options = serde_saphyr::options! {
            // kubectl accepts a repeated key, and Helm charts do produce them.
            duplicate_keys: serde_saphyr::options::DuplicateKeyPolicy::LastWins,
            budget: serde_saphyr::budget! { max_documents: 100_000, max_nodes: 5_000_000, max_events: 10_000_000, max_depth: 128, enforce_alias_anchor_ratio: false, },
            // A commit hash such as 123e456 is a string to kubectl.
            non_finite_float_policy: serde_saphyr::options::NonFiniteFloatPolicy::AsString,
        };
        // JSON objects in a row, as jq writes them, are no YAML, and kubectl takes them.
        let json: Result<Vec<Value>, _> =
            serde_json::Deserializer::from_str(&yaml).into_iter().collect();
        let documents = json
            .or_else(|_| serde_saphyr::from_multiple_with_options(&yaml, options))
            .map_err(|error| {
                let line =
                    error.location().map(|at| format!(", line {}", at.line())).unwrap_or_default();
                let advice = if yaml.contains("{{") {
                    "if it is a template, render it first"
                } else {
                    "correct it"
                };
                let why = text::without_values(&error.without_snippet().to_string());
                error::input(
                    format!("{}{line}", path.display()),
                    format!("not valid YAML ({why}); {advice}"),
                )
            })?;
        documents.iter().for_each(|document| self.add_value(document, document));
        Ok(())
    }

    /// Finds pod specs at any depth. `owner` is the nearest object that has a kind.
    fn add_value(&mut self, value: &Value, owner: &Value) {
        let owner =
            if value["kind"].is_string() && value["metadata"].is_object() { value } else { owner };
        let built_in = WORKLOAD_KINDS.iter().any(|kind| owner["kind"] == *kind);
        // A policy holds patterns where a workload holds images.
        let is_image =
            |image: &Value| scalar(image).is_some_and(|image| !image.contains(['*', '?', '|']));
        let containers =
            || containers_of(value).filter(|container| built_in || is_image(&container["image"]));
        if containers().next().is_some() {
            self.containers.extend(
                containers().map(|container| PodContainer::new(owner, value, container, built_in)),
            );
            self.volumes.extend(items(&value["volumes"]).iter().filter_map(|volume| {
                Some((label(owner, volume), scalar(&volume["image"]["reference"])?))
            }));
        } else if let Some(fields) =
            value.as_object().filter(|_| value["kind"] != "CustomResourceDefinition")
        {
            fields.values().for_each(|child| self.add_value(child, owner));
        } else {
            items(value).iter().for_each(|child| self.add_value(child, owner));
        }
    }
}

fn containers_of(pod: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS.iter().flat_map(|list| items(&pod[*list]))
}

/// Names a container or a volume of the pod that `owner` makes.
fn label(owner: &Value, part: &Value) -> Container {
    let mut label = Container::default();
    label.name = scalar(&part["name"]);
    label.pod = scalar(&owner["metadata"]["name"]).or(scalar(&owner["metadata"]["generateName"]));
    label.namespace = scalar(&owner["metadata"]["namespace"]);
    label
}

/// Whether the volume `name` is an `emptyDir` that no second container could fill.
fn stays_empty(pod: &Value, name: &Value) -> bool {
    let named = |list: &'_ Value| items(list).iter().any(|item| item["name"] == *name);
    items(&pod["volumes"])
        .iter()
        .any(|volume| volume["name"] == *name && volume["emptyDir"].is_object())
        && containers_of(pod).filter(|container| named(&container["volumeMounts"])).count() == 1
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A scalar as it was most likely written: YAML turns an unquoted `true` or `80` into other types.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

fn scalars(value: &Value) -> Vec<String> {
    items(value).iter().filter_map(scalar).collect()
}

fn id(value: &Value) -> Option<u32> {
    // Some tools write every number with a point.
    scalar(value)?.trim_end_matches(".0").parse().ok()
}

fn flag(value: &Value) -> Option<bool> {
    scalar(value)?.parse().ok()
}

/// One container of one pod template.
#[derive(Clone)]
pub struct PodContainer {
    pub label: Container,
    pub image: String,
    spec: Value,
    pod_security: Value,
    mounts: Vec<Mount>,
}

impl PodContainer {
    /// Unless the pod is `complete`, an operator may add containers to it.
    fn new(owner: &Value, pod: &Value, container: &Value, complete: bool) -> Self {
        let mounts = items(&container["volumeMounts"]).iter().filter_map(|mount| {
            let empty = complete && stays_empty(pod, &mount["name"]);
            Some(Mount { destination: scalar(&mount["mountPath"])?, empty })
        });
        Self {
            label: label(owner, container),
            image: scalar(&container["image"]).unwrap_or_default().trim().into(),
            spec: container.clone(),
            pod_security: pod["securityContext"].clone(),
            mounts: mounts.collect(),
        }
    }

    fn security(&self, field: &str) -> &Value {
        Some(&self.spec["securityContext"][field])
            .filter(|own| !own.is_null())
            .unwrap_or(&self.pod_security[field])
    }

    /// The warning, if kubelet would pull the image although it is present.
    pub fn forced_pull(&self) -> Option<Draft> {
        let latest =
            Reference::parse(&self.image).is_some_and(|name| name.tag.as_deref() == Some("latest"));
        let cause = match self.spec["imagePullPolicy"].as_str().unwrap_or_default() {
            "Always" => "imagePullPolicy is Always",
            "" if latest => "imagePullPolicy defaults to Always for the tag latest",
            _ => return None,
        };
        let draft = Draft::new(
            Code::PullForced,
            format!("kubelet will pull {} although it is present", self.image),
        );
        Some(
            draft
                .cause(cause)
                .symptom("ErrImagePull, on a node that reaches no registry")
                .fix("set imagePullPolicy: IfNotPresent"),
        )
    }

    /// The process that CRI would start from `image`, or why kubelet would not let it, or why that cannot be told.
    pub fn workload(&self, image: &Process) -> Result<Workload, Box<Draft>> {
        if let Some((field, kind)) = self.mistyped_field() {
            let message = format!("the start could not be checked: {field} is not {kind}");
            return Err(Draft::new(Code::Unverified, message)
                .fix("correct it; Kubernetes refuses it too")
                .into());
        }
        // CRI reports only the user half of the image's USER to kubelet, so the group half is lost.
        let image_user =
            image.user.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
        let user = id(self.security("runAsUser")).map_or(image_user.into(), |uid| uid.to_string());
        if flag(self.security("runAsNonRoot")) == Some(true)
            && !user.parse::<i64>().is_ok_and(|uid| uid != 0)
        {
            return Err(self.runs_as_root(&user).into());
        }
        let mut workload =
            Workload::new(image, &self.overrides(image)?).with_capabilities(self.capabilities());
        let groups = items(&self.pod_security["supplementalGroups"])
            .iter()
            .chain([&self.pod_security["fsGroup"]]);
        workload.user = User::Spelled {
            user: id(self.security("runAsGroup"))
                .map_or(user.clone(), |gid| format!("{user}:{gid}")),
            groups: groups.filter_map(id).collect(),
            image_groups: self.pod_security["supplementalGroupsPolicy"] != "Strict",
        };
        workload.no_new_privileges = flag(self.security("allowPrivilegeEscalation")) == Some(false);
        workload.mounts.extend(self.mounts.iter().cloned());
        Ok(workload)
    }

    /// A field that decides the start and has the wrong type, and the type that it should have.
    fn mistyped_field(&self) -> Option<(&'static str, &'static str)> {
        let lists =
            ["command", "args", "env", "volumeMounts"].map(|field| (field, &self.spec[field]));
        let lists = lists
            .into_iter()
            .chain(["add", "drop"].map(|field| (field, &self.security("capabilities")[field])));
        let lists =
            lists.map(|(field, value)| (field, "a list", value.is_null() || value.is_array()));
        let ids = ["runAsUser", "runAsGroup", "fsGroup"].map(|field| {
            let value = self.security(field);
            (field, "a numeric id", value.is_null() || id(value).is_some())
        });
        let flags = ["runAsNonRoot", "allowPrivilegeEscalation", "privileged"].map(|field| {
            let value = self.security(field);
            (field, "true or false", value.is_null() || flag(value).is_some())
        });
        lists
            .chain(ids)
            .chain(flags)
            .find(|(.., valid)| !valid)
            .map(|(field, kind, _)| (field, kind))
    }

    fn runs_as_root(&self, user: &str) -> Draft {
        let (message, symptom) = match (id(self.security("runAsUser")), user.parse::<i64>()) {
            (Some(_), _) => {
                ("runAsUser is 0".into(), "container's runAsUser breaks non-root policy".into())
            }
            (None, Ok(_)) => (
                "the image runs as root".into(),
                "container has runAsNonRoot and image will run as root".into(),
            ),
            (None, Err(_)) => (
                format!("the image's user {user:?} is not a number"),
                format!(
                    "container has runAsNonRoot and image has non-numeric user ({user}), cannot verify user is non-root"
                ),
            ),
        };
        let (message, symptom): (String, String) = (message, symptom);
        Draft::new(Code::RunAsRoot, format!("runAsNonRoot is set, and {message}"))
            .symptom(symptom)
            .fix("set runAsUser to a number other than 0")
    }

    fn overrides(&self, image: &Process) -> Result<Overrides, Box<Draft>> {
        let mut overrides = Overrides {
            command: scalars(&self.spec["command"]),
            args: scalars(&self.spec["args"]),
            env: Vec::new(),
            working_dir: scalar(&self.spec["workingDir"]).unwrap_or_default(),
        };
        let unknown = |what: &str| {
            Draft::new(
                Code::Unverified,
                format!("the start could not be checked: {what} is only known in the cluster"),
            )
        };
        // With envFrom, any name may be defined.
        let mut references =
            Vec::from_iter(items(&self.spec["envFrom"]).first().map(|_| "$(".to_owned()));
        for variable in items(&self.spec["env"]) {
            let [name, value] =
                ["name", "value"].map(|key| scalar(&variable[key]).unwrap_or_default());
            // kubelet expands only the pod's own variables, so the image's PATH is not among them.
            let expanded = references.iter().any(|reference| value.contains(reference));
            if (expanded || !variable["valueFrom"].is_null())
                && ["PATH", "LD_LIBRARY_PATH"].contains(&&*name)
            {
                return Err(unknown(&name).into());
            }
            references.push(format!("$({name})"));
            overrides.env.push(format!("{name}={value}"));
        }
        // A finding would show the expanded command, and with it an environment value.
        let first = overrides
            .command
            .first()
            .or(overrides.args.first().filter(|_| !image.has_entrypoint()));
        if first.is_some_and(|command| command.contains("$(")) {
            return Err(unknown("a command with $(VARIABLE)").into());
        }
        Ok(overrides)
    }

    fn capabilities(&self) -> Capabilities {
        let [add, drop] = ["add", "drop"].map(|list| scalars(&self.security("capabilities")[list]));
        let all = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case("ALL"));
        let base = match (all(&drop), all(&add)) {
            _ if flag(self.security("privileged")) == Some(true) => return Capabilities::ALL,
            (true, _) => Capabilities::default(),
            (false, true) => Capabilities::ALL,
            (false, false) => Capabilities::runtime_default(),
        };
        Capabilities((base.0 | Capabilities::named(add).0) & !Capabilities::named(drop).0)
    }
}
