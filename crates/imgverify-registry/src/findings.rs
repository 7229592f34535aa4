//! What the failures of a registry's hosts mean for an image. Only an answer can show damage.

use imgverify_engine::{Code, oci::image::Blob, report::Draft};

use crate::{
    failure::{Failures, Reason},
    repository::Repository,
};

/// A push skips every blob that the registry says it has.
const REPLACE: &str = "delete the blob from the registry's storage, and push the image again";

/// The finding for a blob that the hosts of `repository` did not give intact.
pub fn of_blob(blob: &Blob, repository: &Repository, failures: &Failures) -> Draft {
    if let Some(damage) = failures.damage() {
        let mismatch = match damage.reason {
            Reason::WrongDigest { size, found, .. } => blob.mismatch(size, Some(found)),
            Reason::WrongSize { found, .. } => blob.mismatch(found, None),
            _ => None,
        };
        let longer = || {
            let message = format!("{} {} is too long", blob.noun, blob.digest.short());
            Draft::new(Code::BlobCorrupt, message).blob(blob.digest)
        };
        return mismatch.unwrap_or_else(longer).location(&damage.host).fix(REPLACE);
    }
    if failures.all_not_found() {
        let location = format!("{repository} at {}", failures.hosts());
        return blob.missing().location(location).fix("push the image again");
    }
    unverified("some blobs could not be fetched", failures)
}

/// The finding for `names` that could not be resolved, although not every host said that they are absent.
pub fn of_names(names: &str, failures: &Failures) -> Draft {
    if let Some(damage) = failures.damage() {
        let message = format!("the manifest of {names} has changed");
        let mut draft = Draft::new(Code::BlobCorrupt, message).location(&damage.host).fix(REPLACE);
        if let Reason::WrongDigest { expected, found, .. } = damage.reason {
            draft = draft.blob(expected).expected(expected).found(found);
        }
        return draft;
    }
    unverified(format!("{names} could not be looked up"), failures)
}

pub fn unverified(message: impl Into<String>, failures: &Failures) -> Draft {
    let draft = Draft::new(Code::Unverified, message).cause(failures);
    match failures.0.iter().find(|failure| failure.reason != Reason::NotFound) {
        Some(failure) => draft.fix(failure.advice()),
        None => draft,
    }
}
