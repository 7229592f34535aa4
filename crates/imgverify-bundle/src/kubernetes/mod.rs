//! The images that rendered Kubernetes manifests ask for, and what kubelet makes of their pods.
//!
//! `yaml` parses a file and `repeats` resolves its repeated keys. `search` then walks the objects,
//! and asks `references` about each value that is not a container's image.

mod findings;
mod kinds;
mod objects;
mod placement;
mod pod;
mod pull;
mod references;
mod repeats;
mod template;
mod upgrade;
mod value;
mod variables;
mod volumes;
mod walk;
mod yaml;

use std::{
    collections::{BTreeSet, HashSet},
    fmt,
    path::{Path, PathBuf},
};

use imgverify_engine::{
    Limit, Platform, Result,
    oci::{list, name},
    report::{
        Container,
        text::{count, some_of},
    },
    run::{error, limit},
};
use serde_json::Value;

pub use self::{
    objects::Objects,
    placement::admits,
    pod::{PodContainer, Unstarted},
    pull::ForcedPull,
    references::{Named, Otherwise},
    walk::ImageUse,
};
use self::{
    repeats::Loss,
    walk::{Contents, ObjectWalk},
};
use crate::pasting;

/// The workloads in Kubernetes YAML or JSON, and the other images that it names.
#[derive(Clone)]
pub struct Manifests {
    source: String,
    pub(crate) found: Contents,
}

impl fmt::Debug for Manifests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The containers hold environment values.
        f.debug_struct("Manifests").field("source", &self.source).finish_non_exhaustive()
    }
}

/// What could not be looked into. A string and a number are a file and a line.
#[derive(Clone)]
pub(crate) enum Gap {
    NoContainer(String),
    NoPodFor(Vec<Platform>),
    NoPodTemplate(Container),
    Template(String, u64),
    MisleadingSpace(String, u64, &'static str),
    Kustomization(String, u64),
    Placeholder(Container),
    /// An object that installs others, such as a Helm chart.
    Installer(Container),
    /// An upgrade Plan that gets its version from a server.
    Channel(Container),
    JoinedObjects(String, repeats::Repeat),
    DroppedImage(String, repeats::Repeat),
}

impl Manifests {
    /// Reads a file, or every `.yaml`, `.yml` and `.json` file below a folder. Any object that
    /// holds a pod template counts, in Lists and custom resources too. A template that was not
    /// rendered becomes a finding of the run.
    ///
    /// # Errors
    /// If a file cannot be read or is not YAML.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let top = path.as_ref();
        let mut found = Contents::default();
        if top.is_dir() {
            add_folder(top, &mut HashSet::new(), &mut found)?;
        } else {
            add_file(top, &mut found)?;
        }
        Ok(Self::new(top.display().to_string(), found))
    }

    /// Parses YAML or JSON from memory. Findings give `name` as its file.
    ///
    /// # Errors
    /// If the text is not YAML, or is past [`Limit::DocumentSize`].
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        limit::check(Limit::DocumentSize, text.len() as u64)
            .map_err(|limit| error::past_limit(limit, name))?;
        let mut found = Contents::default();
        add_text(name, &text.replace('\u{feff}', ""), &mut found)?;
        Ok(Self::new(name.into(), found))
    }

    fn new(source: String, mut found: Contents) -> Self {
        let names_no_image = found.containers.is_empty() && found.other_uses.is_empty();
        let is_explained = found.helm_tests > 0 || !found.gaps.is_empty();
        if names_no_image && !is_explained {
            found.gaps.push(Gap::NoContainer(source.clone()));
        }
        Self { source, found }
    }

    /// The images that a cluster with nodes of `platforms` would ask for, sorted and normalised as
    /// CRI does. A repository whose tag an operator chooses is left out.
    pub fn images(&self, platforms: &[Platform]) -> Vec<String> {
        let mut images = BTreeSet::new();
        for container in self.containers(platforms) {
            if !container.image.is_empty() {
                images.insert(name::normalise(&container.image));
            }
        }
        for other in self.other_uses(platforms) {
            if let Named::Exact(name) = &other.image {
                images.insert(name.clone());
            }
        }
        images.into_iter().collect()
    }

    /// The containers of the pods that can run on one of `platforms`.
    pub(crate) fn containers(&self, platforms: &[Platform]) -> Vec<&PodContainer> {
        self.found.containers.iter().filter(|each| admits_any(&each.pod, platforms)).collect()
    }

    pub(crate) fn other_uses(&self, platforms: &[Platform]) -> Vec<&ImageUse> {
        self.found.other_uses.iter().filter(|each| admits_any(&each.placement, platforms)).collect()
    }

    /// What is checked and what is left out, for the head of the report.
    pub(crate) fn describe(&self, platforms: &[Platform]) -> String {
        let containers = self.containers(platforms).len();
        let mut parts = vec![count(containers, "container")];
        parts.push(count(self.images(platforms).len(), "image"));
        let elsewhere = self.found.containers.len() - containers;
        if elsewhere > 0 {
            parts.push(format!("without {} for other platforms", count(elsewhere, "container")));
        }
        if self.found.helm_tests > 0 {
            parts.push(format!("without {}", count(self.found.helm_tests, "Helm test object")));
        }
        if !self.found.repeated_keys.is_empty() {
            let places = some_of(&self.found.repeated_keys, 3);
            parts.push(format!("with only the last value of the repeated key at {places}"));
        }
        format!("{}: Kubernetes manifests, {}", self.source, parts.join(", "))
    }
}

/// With no platform, this machine's is meant.
fn admits_any(pod: &Value, platforms: &[Platform]) -> bool {
    match platforms {
        [] => admits(pod, &Platform::host()),
        _ => platforms.iter().any(|platform| admits(pod, platform)),
    }
}

/// Follows each link to a folder once, so that a loop of them ends.
fn add_folder(top: &Path, seen: &mut HashSet<PathBuf>, found: &mut Contents) -> Result<()> {
    if !seen.insert(top.canonicalize().map_err(error::reading(top))?) {
        return Ok(());
    }
    for entry in walkdir::WalkDir::new(top).min_depth(1).max_depth(1).sort_by_file_name() {
        let path = entry.map_err(error::reading(top))?.into_path();
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_manifest = ["yaml", "yml", "json"].iter().any(|known| extension == *known);
        // A dangling link is an error, and a FIFO would never end.
        let is_special = path.exists() && !path.is_file();
        if path.is_dir() {
            add_folder(&path, seen, found)?;
        } else if is_manifest && !is_special {
            add_file(&path, found)?;
        }
    }
    Ok(())
}

fn add_file(path: &Path, found: &mut Contents) -> Result<()> {
    add_text(&path.display().to_string(), &list::read_text(path)?, found)
}

fn add_text(file: &str, text: &str, found: &mut Contents) -> Result<()> {
    let misleading_space = pasting::misleading_space(text);
    let earlier_gaps = found.gaps.len();
    let mut documents = match yaml::parse(text) {
        Ok(documents) => documents,
        Err(mut error) => {
            let action = error.line.and_then(|line| template::first_action(text, line));
            let Some(line) = action else {
                if let Some((line, cause)) = misleading_space {
                    error = yaml::SyntaxError { line: Some(line), reason: cause.into() };
                }
                return Err(not_yaml(file, text, &error));
            };
            found.gaps.push(Gap::Template(file.into(), line));
            return Ok(());
        }
    };
    let mut repeated = Vec::new();
    for document in &mut documents {
        repeats::resolve(document, &mut repeated);
    }
    for repeat in &repeated {
        match repeat.loss {
            Loss::Object => found.gaps.push(Gap::JoinedObjects(file.into(), repeat.clone())),
            Loss::Image => found.gaps.push(Gap::DroppedImage(file.into(), repeat.clone())),
            Loss::Setting => found.repeated_keys.push(format!("{file}:{}", repeat.line)),
        }
    }

    let mut search = ObjectWalk::new(file, text, found);
    for document in &documents {
        search.document(document);
    }
    if let Some((line, cause)) = misleading_space {
        // The file's other gaps may only follow from this one.
        found.gaps.truncate(earlier_gaps);
        found.gaps.push(Gap::MisleadingSpace(file.into(), line, cause));
    }
    Ok(())
}

fn not_yaml(file: &str, text: &str, error: &yaml::SyntaxError) -> imgverify_engine::Error {
    let place = match error.line {
        Some(line) => format!("{file}, line {line}"),
        None => file.into(),
    };
    let advice =
        if text.contains("{{") { "if it is a template, render it first" } else { "correct it" };
    error::input(place, format!("not valid YAML ({}); {advice}", error.reason))
}
