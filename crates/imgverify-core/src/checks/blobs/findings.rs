//! An image that is not valid here, and a blob that the node cannot use.

use imgverify_engine::{
    Code, Severity,
    oci::image::{Blob, Problem},
    report::Draft,
};

use crate::{
    checks::{fix::Fix, unreadable},
    containerd::content,
    inventory::{BlobFault, Inventory},
};

/// What the same image would be found to have in an archive.
#[derive(Debug)]
pub struct ImageProblem {
    pub(super) problem: Problem,
    /// An image for another machine may be meant, if it is unpacked and an emulator can run it.
    pub(super) is_emulated: bool,
}

impl ImageProblem {
    pub(crate) fn word(&self) -> Draft {
        let draft = self.problem.word();
        if self.is_emulated { draft.severity(Severity::Warning) } else { draft }
    }
}

#[derive(Debug)]
pub struct BlobProblem {
    pub blob: Blob,
    pub fault: BlobFault,
    /// Whether it is an index, a manifest or a config.
    pub(crate) is_document: bool,
}

impl BlobProblem {
    pub fn code(&self) -> Code {
        match self.fault {
            BlobFault::Unrecorded | BlobFault::Gone => Code::BlobMissing,
            BlobFault::NotAFile | BlobFault::Differs { .. } => Code::BlobCorrupt,
            BlobFault::Unreadable(failure) => unreadable::code(failure),
        }
    }

    pub(crate) fn word(&self, inventory: &Inventory) -> Draft {
        let blob = &self.blob;
        let name = blob.to_string();
        let replace = Fix::RepairFromSource.word(inventory);
        let stays = "a new import or pull would keep it";
        let draft = match self.fault {
            BlobFault::Unrecorded => return self.word_unrecorded(),
            BlobFault::Unreadable(failure) => unreadable::word(inventory, &name, failure),
            BlobFault::Gone => Problem::Missing(*blob)
                .word()
                .cause("containerd has a record of it, and its file is gone")
                .fix(replace),
            BlobFault::NotAFile => {
                let message = format!("{name} is not a regular file");
                Draft::new(self.code(), message).cause(stays).fix(replace)
            }
            BlobFault::Differs { size, digest } => {
                let changed = || Draft::new(self.code(), format!("{name} has changed"));
                blob.mismatch(size, digest)
                    .map_or_else(changed, |problem| problem.word())
                    .cause(stays)
                    .fix(replace)
            }
        };
        let path = content::blob_path(&inventory.runtime.root, blob.digest);
        draft.blob(blob.digest).location(path.display())
    }

    fn word_unrecorded(&self) -> Draft {
        let fix = "import or pull the image again, from a source that has all its blobs";
        let draft = Problem::Missing(self.blob).word().fix(fix);
        if self.is_document {
            return draft;
        }
        draft.cause("containerd has neither the blob nor a snapshot of it")
    }
}
