//! What a run was asked to cover.

use serde::{Deserialize, Serialize};

/// What a run covered. A field that would leave nothing out is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Scope {
    /// The platforms that the images were judged for.
    pub platforms: Vec<String>,
    /// On a node, the root of the store, as its containerd names it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub root: Option<String>,
    /// The images that were chosen, as they were typed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    /// The pods that were chosen, as they were typed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
    /// The containerd namespaces that were chosen, if the node has others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<String>,
    /// The snapshotter that was chosen, if another has snapshots.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshotter: Option<String>,
    /// Whether a node was read through the page cache, which can hide damage on the disk.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub page_cache: bool,
}

impl Scope {
    /// Whether some of a node's images or snapshots were left out.
    pub fn is_partial(&self) -> bool {
        self.chooses_images() || !self.namespaces.is_empty() || self.snapshotter.is_some()
    }

    /// Whether a run with this scope looks at all that a run with `other` looks at.
    pub fn covers(&self, other: &Self) -> bool {
        let has_images = !self.chooses_images()
            || (other.chooses_images()
                && includes(&self.images, &other.images)
                && includes(&self.pods, &other.pods));
        let has_namespaces = self.namespaces.is_empty()
            || (!other.namespaces.is_empty() && includes(&self.namespaces, &other.namespaces));
        let has_snapshotter = self.snapshotter.is_none() || self.snapshotter == other.snapshotter;
        has_images
            && has_namespaces
            && has_snapshotter
            && includes(&self.platforms, &other.platforms)
            && (other.page_cache || !self.page_cache)
    }

    fn chooses_images(&self) -> bool {
        !self.images.is_empty() || !self.pods.is_empty()
    }
}

fn includes(all: &[String], some: &[String]) -> bool {
    some.iter().all(|item| all.contains(item))
}
