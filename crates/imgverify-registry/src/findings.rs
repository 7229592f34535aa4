//! What the failures of a registry's hosts mean for an image. Only an answer can show damage.

use std::collections::BTreeSet;

use imgverify_engine::{
    Code, Digest, Severity,
    oci::image::{Blob, Problem},
    report::{Draft, text},
};

use crate::{
    failure::{Failures, Reason},
    repository::Repository,
};

/// A push skips every blob that the registry says it has.
const REPLACE: &str = "delete the blob from the registry's storage, and push the image again";

/// The finding for a problem of an image in `repository`.
pub fn of_image(
    problem: &Problem,
    repository: &Repository,
    failures_of: impl Fn(&Blob) -> Option<Failures>,
) -> Draft {
    match problem {
        Problem::Missing(blob) => of_blob(blob, repository, &failures_of(blob).unwrap_or_default()),
        Problem::Corrupt(..) => problem.word().fix("build and push the image again"),
        _ => problem.word(),
    }
}

/// The finding for a blob that the hosts of `repository` did not give intact.
fn of_blob(blob: &Blob, repository: &Repository, failures: &Failures) -> Draft {
    if let Some(damage) = failures.damage() {
        let mismatch = match damage.reason {
            Reason::WrongDigest { size, found, .. } => blob.mismatch(size, Some(found)),
            Reason::WrongSize { found, .. } => blob.mismatch(found, None),
            _ => None,
        };
        let longer =
            || Draft::new(Code::BlobCorrupt, format!("{blob} is too long")).blob(blob.digest);
        return mismatch
            .map_or_else(longer, |problem| problem.word())
            .location(&damage.host)
            .fix(REPLACE);
    }
    if failures.all_not_found() {
        let location = format!("{repository} at {}", failures.hosts());
        return Problem::Missing(*blob).word().location(location).fix("push the image again");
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
    if failures.end_the_pull() {
        return unverified(format!("{names} cannot be pulled"), failures);
    }
    unverified(format!("{names} could not be looked up"), failures)
}

/// The warning for a blob that containerd first asks `hosts` for.
pub fn with_urls(blob: Digest, hosts: &BTreeSet<String>) -> Draft {
    let hosts = text::some_of(hosts, 3);
    let message = format!("blob {} has urls at {hosts}, which were not asked", blob.short());
    Draft::new(Code::Unverified, message)
        .blob(blob)
        .cause("containerd asks a descriptor's urls before any registry, and fails if it cannot reach them")
        .fix("let the nodes reach that host, or push the image with all its layers and no urls")
}

/// The note for mirrors that failed before a later one answered.
pub fn passed_over(failures: &Failures) -> Draft {
    let message = format!("{} failed, and a later mirror was checked", failures.hosts());
    unverified(message, failures).severity(Severity::Note)
}

fn unverified(message: impl Into<String>, failures: &Failures) -> Draft {
    let draft = Draft::new(Code::Unverified, message).cause(failures);
    let last = failures.0.iter().find(|failure| failure.reason.ends_pull());
    match last.or_else(|| failures.0.iter().find(|failure| failure.reason != Reason::NotFound)) {
        Some(failure) => draft.fix(failure.advice()),
        None => draft,
    }
}
