//! The types of the inventory.

use std::{
    collections::{BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
};

use imgverify_engine::{
    Digest, Platform,
    fs::idmap::IdMap,
    oci::image::{self, Blob},
};

use super::{
    BlobFault, SnapshotterId, Table,
    details::Details,
    ids::{ContainerId, ImageId, SnapshotId},
    records::{BackendRecord, ImageRecord, Namespace, Records, SnapshotRecord, Time},
};
use crate::{
    diff::reader::Reader,
    host::service::Service,
    invocation::Invocation,
    snapshotter::{Format, Snapshotter},
};

#[derive(Default)]
pub struct Inventory {
    pub scope: Scope,
    pub runtime: Runtime,
    /// When the records had been read.
    pub(crate) read_at: Time,
    /// All records, also those outside the scope.
    pub records: Records,
    /// The first is the one that a new container would use.
    pub snapshotters: Table<SnapshotterId, Snapshotter>,
    pub images: Table<ImageId, Image>,
    /// Parents come before their children.
    pub snapshots: Table<SnapshotId, Snapshot>,
    pub containers: Table<ContainerId, Container>,
    /// Good copies of the indexes, manifests and configs that the node cannot read.
    pub fetched_documents: HashMap<Digest, FetchedDocument>,
}

/// What the user asked to have checked.
#[derive(Default)]
pub struct Scope {
    pub namespaces: BTreeSet<String>,
    /// Whether the user named the namespaces.
    pub(crate) some_namespaces: bool,
    /// Whether the user named images or pods.
    pub some_images: bool,
    /// As they were typed.
    pub(crate) images: Vec<String>,
    /// Each as `NAME` or `NAMESPACE/NAME`.
    pub(crate) pods: Vec<String>,
    pub(crate) snapshotter: Option<String>,
    pub(crate) quick: bool,
    pub(crate) only_new: bool,
    pub(crate) direct: bool,
    /// The normalised names of the images that must be present.
    pub(crate) expected: Vec<String>,
    /// The platforms that containers are judged for: the kernel's, unless the user named some.
    pub(crate) platforms: Vec<Platform>,
    /// What a report calls each layer source.
    pub sources: Vec<String>,
}

/// The containerd that the records belong to.
#[derive(Default)]
pub struct Runtime {
    /// See [`Report::machine`](imgverify_engine::Report::machine).
    pub(crate) machine: Option<String>,
    /// The root as containerd names it, wherever this process finds it.
    pub(crate) own_root: PathBuf,
    pub root: PathBuf,
    /// Its socket, as the host names it.
    pub(crate) socket: Option<PathBuf>,
    /// The distribution's own command-line client, which is not in PATH.
    pub(crate) client: Option<PathBuf>,
    pub invocation: Invocation,
    pub service: Service,
    /// The platform that images were resolved for, once they have been read.
    pub(crate) platform: Option<Platform>,
    pub is_running: bool,
    pub is_rootless: bool,
    pub(crate) runs_kubernetes: bool,
    /// Whether its config says which snapshotter pods use. That one is then the first.
    pub(crate) has_cri_snapshotter: bool,
    /// The normalised name of the sandbox image, if CRI is in use.
    pub(crate) sandbox_image: Option<String>,
    /// One that the config names to no effect.
    pub(crate) ignored_sandbox_image: Option<String>,
}

/// One platform of an image in one namespace, with every record that has its target.
pub struct Image {
    pub namespace: String,
    pub records: Vec<ImageRecord>,
    pub content: image::Image,
    /// Its indexes, manifest and config that the node cannot read.
    pub bad_documents: Vec<(Blob, BlobFault)>,
    /// The snapshots of its layers from the lowest up, as far as they exist.
    pub(crate) chains: Table<SnapshotterId, Vec<SnapshotId>>,
    /// The containers that were made from it, without earlier attempts.
    pub(crate) containers: Vec<ContainerId>,
}

/// The committed snapshot of one chain of layers.
pub struct Snapshot {
    pub namespace: String,
    pub snapshotter: SnapshotterId,
    /// Its key in containerd.
    pub chain_id: Digest,
    /// The diff ID of its own layer.
    pub diff_id: Digest,
    /// The blob of that layer, if a manifest names one.
    pub blob: Option<Blob>,
    pub(crate) parent: Option<SnapshotId>,
    pub record: Arc<SnapshotRecord>,
    pub backend: Option<Arc<BackendRecord>>,
    /// The images that have it in their chain. An import that was cut off leaves snapshots with none.
    pub images: Vec<ImageId>,
    /// The containers that see its files, without earlier attempts.
    pub(crate) containers: Vec<ContainerId>,
}

pub struct Container {
    pub(crate) namespace: String,
    pub(crate) id: String,
    /// When its record was made. That tells it from a later container with the same id.
    pub(crate) recorded_at: Time,
    /// The name of its image, as its record has it.
    pub(crate) image_name: String,
    /// Absent if something other than containerd supplies its root.
    pub(crate) snapshot: Option<SnapshotName>,
    /// Absent if that snapshotter holds no snapshot.
    pub(crate) snapshotter: Option<SnapshotterId>,
    pub(crate) details: Details,
    /// The image that it was made from.
    pub(crate) image: Option<ImageId>,
    /// The nearest snapshot of a layer below its own.
    pub(crate) base: Option<SnapshotId>,
    /// Whether it has a live task or process.
    pub is_running: bool,
    /// The attempt that kubelet made after this one.
    pub(crate) next_attempt: Option<ContainerId>,
}

/// How containerd names a snapshot within a namespace.
pub(crate) struct SnapshotName {
    pub(crate) snapshotter: String,
    pub(crate) key: String,
}

pub struct FetchedDocument {
    pub bytes: Arc<[u8]>,
    /// The position of the layer source that supplied it.
    pub source: usize,
}

impl Image {
    /// Its top snapshot in each snapshotter that has all its layers.
    pub(crate) fn tops(&self) -> impl Iterator<Item = SnapshotId> {
        let layers = self.content.layers.len();
        let whole_chains = self.chains.values().iter().filter(move |chain| chain.len() == layers);
        whole_chains.filter_map(|chain| chain.last().copied())
    }

    pub fn is_unpacked(&self) -> bool {
        self.tops().next().is_some()
    }

    /// How many of its layers have a snapshot, in the snapshotter that has the most.
    pub(crate) fn unpacked_layers(&self) -> usize {
        self.chains.values().iter().map(Vec::len).max().unwrap_or(0)
    }

    pub fn names(&self) -> Vec<String> {
        self.records.iter().map(|record| record.name.clone()).collect()
    }
}

impl Container {
    /// Whether kubelet has made no attempt since.
    pub(crate) fn is_current(&self) -> bool {
        self.next_attempt.is_none()
    }

    /// Whether it belongs to the pod that was typed as `NAME` or `NAMESPACE/NAME`.
    pub(crate) fn is_in_pod(&self, typed: &str) -> bool {
        let label = &self.details.label;
        match typed.split_once('/') {
            Some((namespace, pod)) => {
                label.namespace.as_deref() == Some(namespace) && label.pod.as_deref() == Some(pod)
            }
            None => label.pod.as_deref() == Some(typed),
        }
    }
}

impl Inventory {
    /// Whether the databases are faulty. The absence of a record then proves nothing, and a daemon
    /// is asked nothing: it panics when it comes to a damaged page.
    pub fn is_inferred(&self) -> bool {
        self.records.inferred.is_some()
    }

    /// The records of a namespace that an image, snapshot or container of this inventory is in.
    pub fn namespace(&self, name: &str) -> &Namespace {
        &self.records.namespaces[name]
    }

    /// The names of all images in `namespace`, also of those that are not checked.
    pub fn image_names(&self, namespace: &str) -> BTreeSet<String> {
        let Some(records) = self.records.namespaces.get(namespace) else { return BTreeSet::new() };
        records.images.iter().map(|record| record.name.clone()).collect()
    }

    pub fn snapshotter_of(&self, snapshot: SnapshotId) -> &Snapshotter {
        &self.snapshotters[self.snapshots[snapshot].snapshotter]
    }

    pub(crate) fn format_of(&self, snapshot: SnapshotId) -> &'static Format {
        self.snapshotter_of(snapshot).format
    }

    /// `snapshot`, then its parent, and so on.
    pub fn ancestry(&self, snapshot: SnapshotId) -> impl Iterator<Item = SnapshotId> {
        std::iter::successors(Some(snapshot), |id| self.snapshots[*id].parent)
    }

    /// The snapshots whose files a container on `top` sees, the top one first.
    pub(crate) fn visible_from(&self, top: SnapshotId) -> Vec<SnapshotId> {
        if self.format_of(top).is_layered() { self.ancestry(top).collect() } else { vec![top] }
    }

    /// The diff IDs of the chain of `snapshot`, from the lowest layer to its own.
    pub fn diff_ids(&self, snapshot: SnapshotId) -> Vec<Digest> {
        let mut chain: Vec<_> =
            self.ancestry(snapshot).map(|id| self.snapshots[id].diff_id).collect();
        chain.reverse();
        chain
    }

    pub fn reader<'a>(&self, snapshotter: SnapshotterId, idmap: &'a IdMap) -> Reader<'a> {
        let format = self.snapshotters[snapshotter].format;
        Reader { format, rootless: self.runtime.is_rootless, idmap }
    }
}

impl Scope {
    pub(crate) fn names_pod_of(&self, container: &Container) -> bool {
        self.pods.iter().any(|typed| container.is_in_pod(typed))
    }
}
