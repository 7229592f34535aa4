//! One way in which a snapshot is not what its layers say, and what would mend it.
//!
//! A power cut can damage every file of a snapshot, so these types are kept small.

use imgverify_engine::{fs::disk::ReadFailure, layer::meta::Kind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The rooted path in the image.
    pub path: Vec<u8>,
    /// The position in the chain of the layer that it concerns.
    pub(crate) layer: u16,
    /// Absent if a container cannot tell, and it only matters once something else is mended.
    pub fault: Option<Fault>,
    pub remedy: Option<Remedy>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// With the reason, if it is not simply gone.
    Missing(Option<Hidden>),
    /// With the reason, if it was not simply put there.
    Added(Option<Exposed>),
    Type(Change<Kind>),
    Size(Change<u64>),
    /// A file of the right size has other bytes, from this offset on.
    Bytes {
        offset: u64,
    },
    /// A file of the right size has another hash than the cache has for it.
    Hash,
    LinkTarget(Box<Change<Vec<u8>>>),
    /// The major and minor numbers.
    Device(Change<u64>),
    Metadata(Box<MetadataChange>),
    Unreadable(ReadFailure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change<T> {
    pub(crate) expected: T,
    pub(crate) found: T,
}

/// Why a container does not see a file of its image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hidden {
    /// Something else is in the place of its directory.
    DirectoryReplaced,
    Whiteout,
    OpaqueMark,
    /// A lower layer's version shows in its place.
    OlderVersion,
}

/// Why a container sees a file that its image has deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposed {
    WhiteoutLost,
    OpaqueMarkLost,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MetadataChange {
    pub(crate) mode: Option<Change<u32>>,
    /// The uid and the gid.
    pub(crate) owner: Option<Change<(u32, u32)>>,
    /// The name of each xattr that differs, and whether it is set. A value could be a secret.
    pub(crate) xattrs: Vec<(Vec<u8>, Change<bool>)>,
}

/// What to do at the path, in the snapshot's own directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Put what the layers have there, in place of anything else. A directory starts out empty.
    Restore,
    /// Take away what is there, so that the layers below show.
    Remove,
    /// Put a whiteout there, in place of anything else.
    Hide,
    /// Set the mode, owner and xattrs.
    SetMetadata,
    SetOpaque,
    ClearOpaque,
}

impl<T: PartialEq> Change<T> {
    pub(crate) fn between(expected: T, found: T) -> Option<Self> {
        if expected == found { None } else { Some(Self { expected, found }) }
    }
}

impl Difference {
    /// Whether it shows that the snapshot is wrong, and not only that this process could not look.
    pub fn is_damage(&self) -> bool {
        match &self.fault {
            None => false,
            Some(Fault::Unreadable(failure)) => failure.is_damage(),
            Some(_) => true,
        }
    }
}
