//! What a node and archives tell each other before an import. Neither knows the other's formats.

use std::{collections::HashSet, path::PathBuf, sync::Arc};

use crate::{
    Digest, Platform,
    fs::idmap::IdMap,
    oci::image::Image,
    rootfs::{Rules, Tree},
};

/// The node that is to take some archives.
#[derive(Clone, Debug)]
pub struct Destination {
    /// What its containerd was built for.
    pub platform: Platform,
    /// What imports archives there.
    pub tool: ImportTool,
    /// Present if it is rootless, and its ids are known.
    pub idmap: Option<IdMap>,
    /// How its snapshotter applies a layer.
    pub rules: Rules,
    /// The text of each of its binfmt_misc entries.
    pub binfmt_entries: Vec<String>,
    /// Whether it has this process's kernel and CPU.
    pub is_this_machine: bool,
}

/// What imports archives on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportTool {
    /// k3s, from its images folder.
    K3s,
    /// rke2, from its images folder.
    Rke2,
    /// k0s, from its images folder.
    K0s,
    /// ctr 1, or one whose release is not known.
    Ctr,
    /// ctr 2, which also takes gzip and zstd.
    Ctr2,
    /// `docker load`.
    Docker,
}

/// What some archives bring to a node.
#[derive(Debug, Default)]
pub struct Incoming {
    /// The archives that hold images.
    pub archives: Vec<IncomingArchive>,
    /// Their images, for the node's platform.
    pub images: Vec<IncomingImage>,
    /// Whether the import drops the blob of each layer that it has unpacked.
    pub discards_layers: bool,
}

/// One archive, as its importer sees it.
#[derive(Debug)]
pub struct IncomingArchive {
    /// Absent for a stream.
    pub path: Option<PathBuf>,
    /// Its size as a file.
    pub size: u64,
    /// Whether the importer reads it from the node's images folder.
    pub goes_to_folder: bool,
    /// Whether the importer keeps the blobs of all platforms.
    pub keeps_all_platforms: bool,
    /// The digest and the size of each member. containerd stores them all, and then collects the unused.
    pub files: Vec<(Digest, u64)>,
    /// The manifests that containerd makes for a docker-save archive.
    pub made_manifests: HashSet<Digest>,
}

/// One image of an archive.
#[derive(Debug)]
pub struct IncomingImage {
    /// Its documents and layers.
    pub image: Image,
    /// The names that it gets.
    pub names: Vec<String>,
    /// Its root filesystem, if all its layers are sound.
    pub tree: Option<Arc<Tree>>,
}
