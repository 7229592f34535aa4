//! The process that kubelet and CRI make of one container of a pod spec.

use std::sync::Arc;

use imgverify_core::{
    Code, Result,
    image::Process,
    report::{Container, Draft},
    start::{Capabilities, Mount, Overrides, User, Workload},
};
use serde_json::Value;

use super::{
    objects::Objects,
    value::{containers_of, flag, id, items, scalar, scalars},
};

/// One container of one pod template.
#[derive(Clone)]
pub struct PodContainer {
    pub label: Container,
    pub image: String,
    /// The container's own spec.
    pub spec: Value,
    /// The spec of the whole pod.
    pub pod: Arc<Value>,
    /// Whether the spec is final. In a custom resource, an operator may add containers and volumes.
    pub complete: bool,
}

impl PodContainer {
    pub fn new(label: Container, pod: Arc<Value>, spec: &Value, complete: bool) -> Self {
        let image = scalar(&spec["image"]).unwrap_or_default().trim().into();
        Self { label, image, spec: spec.clone(), pod, complete }
    }

    fn mounts(&self) -> impl Iterator<Item = Mount> {
        items(&self.spec["volumeMounts"]).iter().filter_map(|mount| {
            let empty = self.complete && stays_empty(&self.pod, &mount["name"]);
            Some(Mount { destination: scalar(&mount["mountPath"])?, empty })
        })
    }

    fn security(&self, field: &str) -> &Value {
        Some(&self.spec["securityContext"][field])
            .filter(|own| !own.is_null())
            .unwrap_or(&self.pod["securityContext"][field])
    }

    /// The process that CRI would start from `image`, or why kubelet would not let it, or why that cannot be told.
    pub fn workload(
        &self,
        image: &Process,
        _objects: &Objects<'_>,
    ) -> Result<Workload, Box<Draft>> {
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
        let groups = items(&self.pod["securityContext"]["supplementalGroups"])
            .iter()
            .chain([&self.pod["securityContext"]["fsGroup"]]);
        workload.user = User::Spelled {
            user: id(self.security("runAsGroup"))
                .map_or(user.clone(), |gid| format!("{user}:{gid}")),
            groups: groups.filter_map(id).collect(),
            image_groups: self.pod["securityContext"]["supplementalGroupsPolicy"] != "Strict",
        };
        workload.no_new_privileges = flag(self.security("allowPrivilegeEscalation")) == Some(false);
        workload.mounts.extend(self.mounts());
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

/// Whether the volume `name` is an `emptyDir` that no second container could fill.
fn stays_empty(pod: &Value, name: &Value) -> bool {
    let named = |list: &'_ Value| items(list).iter().any(|item| item["name"] == *name);
    items(&pod["volumes"])
        .iter()
        .any(|volume| volume["name"] == *name && volume["emptyDir"].is_object())
        && containers_of(pod).filter(|container| named(&container["volumeMounts"])).count() == 1
}
