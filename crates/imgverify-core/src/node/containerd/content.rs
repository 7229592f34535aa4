//! The blobs of a node. They are read from their files, because the daemon's `Read` hides appended bytes.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use super::records::Namespace;
use crate::{
    Code, Digest, Result,
    image::{Blob, Store},
    node::{disk, scan::Spare},
    report::Draft,
};

pub(crate) const FOLDER: &str = "io.containerd.content.v1.content";

/// The file of the blob `digest` in the containerd root `root`.
pub(crate) fn blob_path(root: &Path, digest: Digest) -> PathBuf {
    root.join(FOLDER).join("blobs/sha256").join(digest.hex())
}

/// Opens a blob, and gives its size.
pub(crate) fn open(root: &Path, digest: Digest) -> io::Result<(File, u64)> {
    let file = disk::open_regular(&blob_path(root, digest))?;
    let size = file.metadata()?.len();
    Ok((file, size))
}

/// The digests of all the blob files that can be listed.
pub(crate) fn files(root: &Path) -> Vec<Digest> {
    let entries = root.join(FOLDER).join("blobs/sha256").read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| Digest::from_hex(entry.file_name().as_encoded_bytes())).collect()
}

/// The finding for a blob whose file is gone or cannot be read.
pub(crate) fn unreadable(root: &Path, blob: &Blob, error: &io::Error) -> Draft {
    let name = format!("{} {}", blob.noun, blob.digest.short());
    let draft = match error.kind() {
        io::ErrorKind::NotFound => blob
            .missing()
            .cause("containerd has a record of it, and its file is gone")
            .fix("import the image again, or run imgverify repair --against ARCHIVE"),
        io::ErrorKind::InvalidInput => {
            mendable(Draft::new(Code::BlobCorrupt, format!("{name} is not a regular file")), blob)
        }
        _ => disk::unreadable(&name, error),
    };
    draft.blob(blob.digest).location(blob_path(root, blob.digest).display())
}

/// The finding, if a file of `size` bytes is not `blob`.
pub(crate) fn mismatch(
    root: &Path,
    blob: &Blob,
    size: u64,
    digest: Option<Digest>,
) -> Option<Draft> {
    blob.mismatch(size, digest)
        .map(|draft| mendable(draft, blob).location(blob_path(root, blob.digest).display()))
}

fn mendable(draft: Draft, blob: &Blob) -> Draft {
    draft.fix(format!("imgverify repair --against ARCHIVE, or ctr -n NAMESPACE content rm {} and import again; an import alone keeps it", blob.digest))
}

/// Fills in the `ctr` command of a damaged blob's fix, once the blob's namespace is known.
pub(crate) fn with_ctr(mut draft: Draft, ctr: impl FnOnce() -> Option<String>) -> Draft {
    if let (Code::BlobCorrupt, Some(fix)) = (draft.0.code, &mut draft.0.fix)
        && let Some(ctr) = ctr()
    {
        *fix = fix.replace("ctr -n NAMESPACE", &ctr);
    }
    draft
}

/// The finding for a blob that the image's namespace has no record of.
pub(crate) fn unrecorded(blob: &Blob) -> Draft {
    blob.missing().fix("import or pull the image again, from a source that has all its blobs")
}

/// The blobs as one namespace sees them.
pub(crate) struct Content<'a> {
    pub(crate) root: &'a Path,
    pub(crate) namespace: &'a Namespace,
    /// Whether meta.db is whole, so that a blob with no record is out of containerd's reach.
    pub(crate) whole: bool,
    pub(crate) spare: &'a Spare<'a>,
}

impl Content<'_> {
    fn read(&self, blob: &Blob) -> Result<Vec<u8>, Box<Draft>> {
        if !self.claims(blob.digest) {
            return Err(unrecorded(blob).into());
        }
        let mut bytes = Vec::new();
        let read = open(self.root, blob.digest)
            .and_then(|(file, size)| file.take(blob.size).read_to_end(&mut bytes).map(|_| size));
        let size = read.map_err(|error| unreadable(self.root, blob, &error))?;
        mismatch(self.root, blob, size, Some(Digest::of(&bytes)))
            .map_or(Ok(bytes), |draft| Err(draft.into()))
    }
}

impl Store for Content<'_> {
    fn claims(&self, digest: Digest) -> bool {
        self.namespace.content.contains_key(&digest)
            || (!self.whole && blob_path(self.root, digest).exists())
    }

    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<Draft>) {
        match self.read(blob) {
            Ok(bytes) => (Some(bytes.into()), None),
            Err(problem) => (self.spare.document(blob.digest).map(Cow::from), Some(*problem)),
        }
    }
}
