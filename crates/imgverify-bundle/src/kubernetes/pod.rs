//! The process that kubelet and CRI make of one container of a pod spec.

use std::{collections::HashSet, sync::Arc};

use imgverify_engine::{Result, oci::image::Process, report::Container};
use imgverify_start::{Capabilities, Meter, Occasion, Overrides, Probe, Text, User, Workload};
use serde_json::Value;

use super::{
    objects::Objects,
    value::{flag, id, items, scalar, scalars},
    variables::Variables,
    volumes::Volumes,
};

/// The last id of the user namespace that kubelet gives a pod with `hostUsers: false`.
const HIGHEST_POD_ID: u32 = 65535;

/// One container of one pod template.
#[derive(Clone)]
pub struct PodContainer {
    pub subject: Container,
    pub image: String,
    /// The container's own spec.
    pub spec: Value,
    /// The spec of the whole pod.
    pub pod: Arc<Value>,
    /// Whether the spec is final. In a custom resource, an operator may add containers and volumes.
    pub complete: bool,
}

/// Why kubelet would not start a container, or why its process cannot be told.
pub enum Unstarted {
    Mistyped {
        field: &'static str,
        kind: &'static str,
    },
    OnlyInCluster(String),
    OutOfBudget,
    /// This and the next two go against `runAsNonRoot`.
    RootInPod,
    RootInImage,
    NamedUser(String),
}

impl PodContainer {
    pub fn new(subject: Container, pod: Arc<Value>, spec: &Value, complete: bool) -> Self {
        let image = scalar(&spec["image"]).unwrap_or_default().trim().into();
        Self { subject, image, spec: spec.clone(), pod, complete }
    }

    /// A field of the container's security context, or else of the pod's.
    fn security(&self, field: &str) -> &Value {
        let own = &self.spec["securityContext"][field];
        // A pod's context has no such fields, and the API server drops them.
        let is_of_container =
            ["allowPrivilegeEscalation", "capabilities", "privileged"].contains(&field);
        if own.is_null() && !is_of_container { &self.pod["securityContext"][field] } else { own }
    }

    /// The process that CRI would start from `image`.
    pub fn workload(
        &self,
        image: &Process,
        objects: &Objects<'_>,
        meter: &Meter<'_>,
    ) -> Result<Workload, Unstarted> {
        if let Some((field, kind)) = self.mistyped_field() {
            return Err(Unstarted::Mistyped { field, kind });
        }
        if let Some(subject) = self.depends_on_cluster(image) {
            return Err(Unstarted::OnlyInCluster(subject));
        }
        // CRI reports only the user half of the image's USER to kubelet, so the group half is lost.
        let image_user =
            image.user.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
        let user = id(self.security("runAsUser")).map_or(image_user.into(), |uid| uid.to_string());
        if flag(self.security("runAsNonRoot")) == Some(true)
            && !user.parse::<i64>().is_ok_and(|uid| uid != 0)
        {
            return Err(match (id(self.security("runAsUser")), user.parse::<i64>()) {
                (Some(_), _) => Unstarted::RootInPod,
                (None, Ok(_)) => Unstarted::RootInImage,
                (None, Err(_)) => Unstarted::NamedUser(user),
            });
        }

        let namespace = self.subject.namespace.as_deref();
        let volumes = Volumes { pod: &self.pod, objects, namespace, complete: self.complete };

        if !meter.spend_bytes(Workload::cost_of_new(image)) || !volumes.afford(&self.spec, meter) {
            return Err(Unstarted::OutOfBudget);
        }
        let variables = Variables::of(&self.spec, objects, namespace, meter);
        let expand = |words: &Value| {
            scalars(words).iter().map(|word| variables.expand(word, meter)).collect()
        };
        let overrides = Overrides {
            command: expand(&self.spec["command"]),
            args: expand(&self.spec["args"]),
            working_dir: scalar(&self.spec["workingDir"]).unwrap_or_default(),
        };
        let mut workload = Workload::new(image, &overrides).with_capabilities(self.capabilities());
        if !self.complete {
            workload.environment.allow_any();
        }
        variables.apply(&mut workload.environment);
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
        workload.read_only_root = flag(self.security("readOnlyRootFilesystem")) == Some(true);
        if flag(&self.pod["hostUsers"]) == Some(false) {
            workload.highest_id = Some(HIGHEST_POD_ID);
        }
        workload.runtime = scalar(&self.pod["runtimeClassName"]);
        workload.probes = self.probes(&variables, meter);
        workload.mounts.extend(volumes.mounts(&self.spec));
        Ok(workload)
    }

    /// A field that decides the start and has the wrong type, and the type that it should have.
    fn mistyped_field(&self) -> Option<(&'static str, &'static str)> {
        let capabilities = self.security("capabilities");
        let of_spec =
            ["command", "args", "env", "volumeMounts"].map(|field| (field, &self.spec[field]));
        let of_capabilities = ["add", "drop"].map(|field| (field, &capabilities[field]));
        for (field, value) in of_spec.into_iter().chain(of_capabilities) {
            if !value.is_null() && !value.is_array() {
                return Some((field, "a list"));
            }
        }
        for field in ["runAsUser", "runAsGroup", "fsGroup"] {
            if !self.security(field).is_null() && id(self.security(field)).is_none() {
                return Some((field, "a numeric id"));
            }
        }
        for field in ["runAsNonRoot", "allowPrivilegeEscalation", "privileged"] {
            if !self.security(field).is_null() && flag(self.security(field)).is_none() {
                return Some((field, "true or false"));
            }
        }
        None
    }

    /// What decides the first program and is made of other variables. A finding would show their values.
    fn depends_on_cluster(&self, image: &Process) -> Option<String> {
        // With envFrom, any name may be defined.
        let has_source = !items(&self.spec["envFrom"]).is_empty();
        let mut defined = HashSet::new();
        for variable in items(&self.spec["env"]) {
            let [name, value] =
                ["name", "value"].map(|key| scalar(&variable[key]).unwrap_or_default());
            if ["PATH", "LD_LIBRARY_PATH"].contains(&&*name) {
                // kubelet expands only the pod's own variables, so the image's PATH is not among them.
                let mut references = value.split("$(").skip(1);
                let is_expanded = references.any(|rest| {
                    has_source
                        || rest.split_once(')').is_some_and(|(name, _)| defined.contains(name))
                });
                if is_expanded || !variable["valueFrom"].is_null() {
                    return Some(name);
                }
            }
            defined.insert(name);
        }
        let mut words = scalars(&self.spec["command"]);
        if !image.has_entrypoint() {
            words.extend(scalars(&self.spec["args"]));
        }
        words.first()?.contains("$(").then(|| "a command with $(VARIABLE)".into())
    }

    fn probes(&self, variables: &Variables, meter: &Meter<'_>) -> Vec<Probe> {
        let lifecycle = &self.spec["lifecycle"];
        let handlers = [
            (Occasion::Startup, &self.spec["startupProbe"]),
            (Occasion::Liveness, &self.spec["livenessProbe"]),
            (Occasion::Readiness, &self.spec["readinessProbe"]),
            (Occasion::PostStart, &lifecycle["postStart"]),
            (Occasion::PreStop, &lifecycle["preStop"]),
        ];
        let mut probes = Vec::new();
        for (occasion, handler) in handlers {
            let words = scalars(&handler["exec"]["command"]);
            // kubelet expands variables in a probe, and not in a hook.
            let arguments: Vec<Text> = match occasion {
                Occasion::PostStart | Occasion::PreStop => {
                    words.into_iter().map(Text::from).collect()
                }
                _ => words.iter().map(|word| variables.expand(word, meter)).collect(),
            };
            if !arguments.is_empty() {
                probes.push(Probe { occasion, arguments });
            }
        }
        probes
    }

    fn capabilities(&self) -> Capabilities {
        let [add, drop] = ["add", "drop"].map(|list| scalars(&self.security("capabilities")[list]));
        let all = |names: &[String]| names.iter().any(|name| name.eq_ignore_ascii_case("ALL"));
        if flag(self.security("privileged")) == Some(true) {
            return Capabilities::ALL;
        }
        let base = match (all(&drop), all(&add)) {
            (true, _) => Capabilities::default(),
            (false, true) => Capabilities::ALL,
            (false, false) => Capabilities::runtime_default(),
        };
        Capabilities((base.0 | Capabilities::named(add).0) & !Capabilities::named(drop).0)
    }
}
