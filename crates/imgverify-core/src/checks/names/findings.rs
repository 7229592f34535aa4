//! An image that a pod would not find by its name.

use std::collections::BTreeSet;

use imgverify_engine::{Code, oci::name, report::Draft};

use crate::{
    containerd::commands,
    inventory::{Inventory, records::CRI_NAMESPACE},
};

#[derive(Debug)]
pub enum NameProblem {
    /// An expected image is absent.
    Missing {
        name: String,
        /// The names that a pod could use.
        present: BTreeSet<String>,
        /// A namespace that has it.
        found_in: Option<String>,
    },
    SandboxImageMissing(String),
    /// CRI can look up none of these names, which are all that an image has.
    Unreachable(Vec<String>),
}

impl NameProblem {
    pub(crate) fn word(&self, inventory: &Inventory) -> Draft {
        match self {
            Self::Missing { name, present, found_in } => {
                word_missing(inventory, name, present, found_in.as_deref())
            }
            Self::SandboxImageMissing(name) => word_sandbox_image(inventory, name),
            Self::Unreachable(names) => name::unreachable(names),
        }
    }
}

fn word_missing(
    inventory: &Inventory,
    name: &str,
    present: &BTreeSet<String>,
    found_in: Option<&str>,
) -> Draft {
    let draft = name::image_missing(name, present);
    let namespaces = &inventory.scope.namespaces;
    let wanted = match namespaces.first() {
        Some(first) if !namespaces.contains(CRI_NAMESPACE) => first,
        _ => CRI_NAMESPACE,
    };
    match found_in {
        Some(holder) => draft
            .cause(format!("it is in the containerd namespace {holder}, not in {wanted}"))
            .fix(commands::copy_image(inventory, name, holder, wanted)),
        None if commands::checks_only_docker(inventory) => {
            draft.fix(commands::pull_with_docker(name))
        }
        None => draft,
    }
}

fn word_sandbox_image(inventory: &Inventory, name: &str) -> Draft {
    let message = format!("the sandbox image {name} is not present");
    let present = inventory.image_names(CRI_NAMESPACE);
    let draft = Draft::new(Code::SandboxImageMissing, message)
        .expected(name)
        .with(name::near_miss(name, present.iter().map(String::as_str)), Draft::found)
        .symptom(format!("failed to get sandbox image {name:?}"))
        .fix("import it, and label it io.cri-containerd.pinned=pinned so that kubelet keeps it");
    let Some(ignored) = &inventory.runtime.ignored_sandbox_image else { return draft };
    draft
        .cause(format!(
            "the config names {ignored}, which this containerd ignores: the key is of another config version, or an imported file overrides it"
        ))
        .fix(format!(
            "import {name}, or change the config until containerd config dump shows {ignored}, and then: {}", inventory.runtime.service.restart()
        ))
}
