//! The containers in rendered Kubernetes manifests, and what kubelet makes of them.

mod objects;
mod pod;
mod pull;
mod value;

use std::{
    collections::HashSet,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use imgverify_core::{Result, error, list, report::Container, text};
use serde_json::Value;

use self::value::{containers_of, items, scalar};
pub use self::{objects::Objects, pod::PodContainer, pull::forced_pull};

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
    /// The ConfigMaps and Secrets.
    pub(crate) objects: Vec<Value>,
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
        let mut manifests =
            Self { source, containers: Vec::new(), volumes: Vec::new(), objects: Vec::new() };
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
        if objects::KINDS.iter().any(|kind| value["kind"] == *kind) && value["metadata"].is_object()
        {
            self.objects.push(value.clone());
            return;
        }
        let built_in = WORKLOAD_KINDS.iter().any(|kind| owner["kind"] == *kind);
        // A policy holds patterns where a workload holds images.
        let is_image =
            |image: &Value| scalar(image).is_some_and(|image| !image.contains(['*', '?', '|']));
        let containers =
            || containers_of(value).filter(|container| built_in || is_image(&container["image"]));
        if containers().next().is_some() {
            let pod = Arc::new(value.clone());
            self.containers.extend(containers().map(|container| {
                PodContainer::new(label(owner, container), pod.clone(), container, built_in)
            }));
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

/// Names a container or a volume of the pod that `owner` makes.
fn label(owner: &Value, part: &Value) -> Container {
    let mut label = Container::default();
    label.name = scalar(&part["name"]);
    label.pod = scalar(&owner["metadata"]["name"]).or(scalar(&owner["metadata"]["generateName"]));
    label.namespace = scalar(&owner["metadata"]["namespace"]);
    label
}
