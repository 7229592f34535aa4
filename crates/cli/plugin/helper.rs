//! The temporary pod in which the plugin runs imgverify on a node.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{
    daemonset::{self, NAME},
    error::PluginError,
    kubectl::{Kubectl, Reply, Right, list_at, text_at},
};
use crate::{args, output};

const IMAGE: &str = concat!("localhost/imgverify:", env!("CARGO_PKG_VERSION"));
const LABEL: &str = "imgverify-helper";
/// After this many seconds the kubelet ends a pod whose plugin was killed.
const LIFETIME: u32 = 6 * 3600;
const START_POLL: Duration = Duration::from_millis(300);
/// Any other reason why a container does not run means that its start has failed.
const STARTING: [&str; 2] = ["ContainerCreating", "PodInitializing"];
/// A node under disk or memory pressure admits and keeps only critical pods.
const CRITICAL: &str = "system-node-critical";
/// The reasons for both lists are in docs/fleet.md, and the chart has the same.
const READ_CAPABILITIES: [&str; 2] = ["DAC_READ_SEARCH", "SYS_ADMIN"];
const WRITE_CAPABILITIES: [&str; 6] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"];

/// The pod is deleted when this is dropped.
pub struct Helper<'a> {
    kubectl: &'a Kubectl,
    pub namespace: String,
    pub name: String,
}

/// The pod in which imgverify runs on a node.
pub struct Runner<'a> {
    pub namespace: String,
    pub name: String,
    _helper: Option<Helper<'a>>,
}

impl<'a> Runner<'a> {
    /// The DaemonSet's pod answers at once, but it may be unable to write or to reach a registry.
    pub fn on(
        kubectl: &'a Kubectl,
        args: &args::Plugin,
        node: &str,
        daemon: Option<&Value>,
    ) -> Result<Self, PluginError> {
        let is_chosen = args.image.is_some() || args.helper_namespace.is_some();
        let needs_own_pod = args.repair || args.fetch || is_chosen;
        if let Some(pod) = daemon.filter(|pod| daemonset::is_running(pod) && !needs_own_pod) {
            let text = |pointer| text_at(pod, pointer).into();
            return Ok(Self {
                namespace: text("/metadata/namespace"),
                name: text("/metadata/name"),
                _helper: None,
            });
        }
        let namespace = prepare(kubectl, args, daemon)?;
        let helper = Helper::start(kubectl, args, &namespace, node, daemon)?;
        Ok(Self { namespace, name: helper.name.clone(), _helper: Some(helper) })
    }
}

/// Chooses the namespace for helpers, and checks that the user can make, use and delete one there.
pub fn prepare(
    kubectl: &Kubectl,
    args: &args::Plugin,
    daemon: Option<&Value>,
) -> Result<String, PluginError> {
    // Both are likely to admit a pod that mounts the host.
    let usual = daemon.map_or("kube-system", |pod| text_at(pod, "/metadata/namespace"));
    let namespace = args.helper_namespace.as_deref().unwrap_or(usual);
    for (verb, resource) in
        [("create", "pods"), ("get", "pods"), ("delete", "pods"), ("create", "pods/exec")]
    {
        kubectl.require(Right { verb, resource, namespace: Some(namespace) })?;
    }
    // A plugin that was killed has left its pod. If this fails, the next run tries again.
    let ours = format!("--selector=app={LABEL}");
    let ended = "--field-selector=status.phase!=Running,status.phase!=Pending";
    let words = ["delete", "pods", &ours, ended, "--wait=false"];
    kubectl.call(Some(namespace), &words)?;
    Ok(namespace.into())
}

impl<'a> Helper<'a> {
    /// Starts a pod on `node`, like the DaemonSet's pod `daemon` if there is one.
    pub fn start(
        kubectl: &'a Kubectl,
        args: &args::Plugin,
        namespace: &str,
        node: &str,
        daemon: Option<&Value>,
    ) -> Result<Self, PluginError> {
        let mut spec = spec(args, node, daemon);
        let mut may_be_critical = true;
        loop {
            let name = format!("{LABEL}-{:08x}", fastrand::u32(..));
            // This comes first, as a call that fails may still have created the pod.
            let helper = Self { kubectl, namespace: namespace.into(), name };
            let created = helper.create(&spec)?;
            let is_critical = spec["priorityClassName"] == CRITICAL;
            if !created.success && is_critical {
                // Some clusters, such as GKE, keep that class to some namespaces.
                (spec["priorityClassName"], may_be_critical) = (Value::Null, false);
                continue;
            } else if !created.success {
                return Err(PluginError::Kubectl(created.complaint()));
            }
            let Some(trouble) = helper.wait_for_start(args.start_timeout)? else {
                return Ok(helper);
            };
            let propagation = &mut spec["containers"][0]["volumeMounts"][0]["mountPropagation"];
            if trouble["reason"] == "CreateContainerError" && *propagation != "None" {
                // containerd refuses propagation from a mount that is not shared.
                *propagation = json!("None");
            } else if trouble["reason"] == "Evicted" && !is_critical && may_be_critical {
                spec["priorityClassName"] = json!(CRITICAL);
            } else {
                let image = text_at(&spec, "/containers/0/image").into();
                let reason = daemonset::describe(&trouble);
                return Err(PluginError::HelperFailed { node: node.into(), image, reason });
            }
        }
    }

    fn create(&self, spec: &Value) -> Result<Reply, PluginError> {
        let metadata = json!({"name": self.name, "labels": {"app": LABEL}});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        let words = ["create", "--filename=-", "--validate=false"];
        self.kubectl.call_to_the_end(&self.namespace, &words, &pod.to_string())
    }

    /// Gives the [trouble](daemonset::trouble) if the pod does not start.
    fn wait_for_start(&self, timeout: Duration) -> Result<Option<Value>, PluginError> {
        let started = Instant::now();
        let get = Right { verb: "get", resource: "pods", namespace: Some(&self.namespace) };
        while started.elapsed() < timeout {
            let pod = self.kubectl.get(get, &[&self.name])?;
            if daemonset::is_running(&pod) {
                return Ok(None);
            }
            if let Some(trouble) = daemonset::trouble(&pod)
                && !STARTING.contains(&text_at(trouble, "/reason"))
            {
                return Ok(Some(trouble.clone()));
            }
            self.kubectl.stop.sleep(START_POLL);
        }
        Ok(Some(json!({"reason": format!("it has not started in {} s", timeout.as_secs())})))
    }
}

impl Drop for Helper<'_> {
    fn drop(&mut self) {
        // With --force the object goes at once, even if the node is down. The kubelet then ends the container.
        let words = ["delete", "pod", &self.name, "--force", "--wait=false", "--ignore-not-found"];
        let deleted = self.kubectl.call_to_the_end(&self.namespace, &words, "");
        if !deleted.is_ok_and(|reply| reply.success) {
            let Self { namespace, name, .. } = self;
            output::warn(format!("a pod may be left: kubectl delete pod -n {namespace} {name}"));
        }
    }
}

fn spec(args: &args::Plugin, node: &str, daemon: Option<&Value>) -> Value {
    let mut capabilities = READ_CAPABILITIES.to_vec();
    if args.repair {
        capabilities.extend(WRITE_CAPABILITIES);
    }
    if !args.no_fetch {
        // The kubelet's credential plugins run in the host's root.
        capabilities.push("SYS_CHROOT");
    }
    let mut container = json!({
        "name": NAME,
        "image": IMAGE,
        "imagePullPolicy": "IfNotPresent",
        "args": ["idle"],
        "env": [{"name": "NODE_NAME", "value": node}],
        "securityContext": {
            "runAsUser": 0,
            "readOnlyRootFilesystem": true,
            "seLinuxOptions": {"type": "spc_t"},
            "seccompProfile": {"type": "RuntimeDefault"},
            "capabilities": {"drop": ["ALL"], "add": capabilities},
        },
    });
    let mut spec = json!({
        "nodeName": node,
        // A critical pod displaces another on a full node. A scan is critical only if it must be.
        "priorityClassName": args.repair.then_some(CRITICAL),
        "restartPolicy": "Never",
        "activeDeadlineSeconds": LIFETIME,
        "automountServiceAccountToken": false,
        "enableServiceLinks": false,
        // It needs no working CNI, and reaches registries as the node does.
        "hostNetwork": true,
        "tolerations": [{"operator": "Exists"}],
    });
    let mut volumes = vec![json!({"name": "host", "hostPath": {"path": "/", "type": "Directory"}})];
    let mut mounts = vec![json!({
        "name": "host",
        "mountPath": "/host",
        "readOnly": !args.repair,
        "mountPropagation": "HostToContainer",
    })];
    if args.repair {
        // A repair reads another node's export more than once, and so keeps it in a file.
        volumes.push(json!({"name": "imgverify-input", "emptyDir": {}}));
        mounts.push(json!({"name": "imgverify-input", "mountPath": "/tmp"}));
    }

    if let Some(pod) = daemon
        && let Some(model) = daemonset::container(pod)
    {
        container["image"] = model["image"].clone();
        container["imagePullPolicy"] = model["imagePullPolicy"].clone();
        let has_secrets = daemonset::shares_namespace(pod, args);
        if has_secrets {
            container["env"] = model["env"].clone();
            container["envFrom"] = model["envFrom"].clone();
            spec["imagePullSecrets"] = pod["spec"]["imagePullSecrets"].clone();
        }
        // The cache and the pull secrets. The service account's token is a projected volume.
        for volume in list_at(pod, "/spec/volumes") {
            if text_at(volume, "/hostPath/path") == "/" || volume["projected"].is_object() {
                continue;
            }
            if !has_secrets && !volume["hostPath"].is_object() {
                continue;
            }
            volumes.push(volume.clone());
            let all = list_at(model, "/volumeMounts").iter();
            mounts.extend(all.filter(|mount| mount["name"] == volume["name"]).cloned());
        }
    }
    if let Some(image) = &args.image {
        container["image"] = json!(image);
    }
    container["volumeMounts"] = json!(mounts);
    spec["volumes"] = json!(volumes);
    spec["containers"] = json!([container]);
    spec
}
