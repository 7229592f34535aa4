//! A blob that an image needs, and that the node cannot use.

use imgverify_engine::{
    Code,
    oci::image::{Blob, Problem},
    report::Draft,
};

use crate::{
    checks::{fix::Fix, unreadable},
    containerd::content::{self, BlobFault},
    inventory::Inventory,
};

#[derive(Debug)]
pub struct BlobProblem {
    pub blob: Blob,
    pub fault: BlobFault,
    /// Whether it is an index, a manifest or a config.
    pub(crate) is_document: bool,
}

impl BlobProblem {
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
                Draft::new(Code::BlobCorrupt, message).cause(stays).fix(replace)
            }
            BlobFault::Differs { size, digest } => {
                let changed = || Draft::new(Code::BlobCorrupt, format!("{name} has changed"));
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
