//! Why the node's copy of a blob is of no use.

use std::io;

use imgverify_engine::{
    Digest,
    fs::disk::{self, ReadFailure},
    oci::image::Blob,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlobFault {
    /// The image's namespace has no record of it.
    Unrecorded,
    /// It has a record, and no file.
    Gone,
    NotAFile,
    /// What its file has in place of the blob's size and digest. One with the wrong size is not hashed.
    Differs {
        size: u64,
        digest: Option<Digest>,
    },
    Unreadable(ReadFailure),
}

impl BlobFault {
    pub fn of_error(error: &io::Error) -> Self {
        match error.kind() {
            _ if disk::is_absence(error) => Self::Gone,
            io::ErrorKind::InvalidInput => Self::NotAFile,
            _ => Self::Unreadable(ReadFailure::of(error)),
        }
    }

    /// The fault, if a file with this size and digest is not `blob`.
    pub(crate) fn of_file(blob: &Blob, size: u64, digest: Option<Digest>) -> Option<Self> {
        let is_blob = size == blob.size && digest.is_none_or(|digest| digest == blob.digest);
        if is_blob { None } else { Some(Self::Differs { size, digest }) }
    }

    /// Whether the blob's file is gone or wrong, so that putting a good copy there would mend it.
    pub fn is_file_damage(self) -> bool {
        match self {
            Self::Unrecorded => false,
            Self::Gone | Self::NotAFile | Self::Differs { .. } => true,
            Self::Unreadable(failure) => failure.is_damage(),
        }
    }
}
