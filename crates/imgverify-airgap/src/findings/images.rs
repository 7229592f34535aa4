//! The wording of what is wrong with an image or a blob in an archive.

use imgverify_engine::{
    Code, Severity,
    oci::image::{BlobType, Problem},
    report::Draft,
};

use crate::{contents::Contents, outcome::Part};

/// The finding for a problem of one `part` of an archive.
pub fn word(problem: &Problem, part: &Part, contents: &Contents) -> Draft {
    let mut message = message_of(problem, contents);
    if let Part::OtherPlatform(platform) = part {
        message = format!("{message}, in the image for {platform}");
    }
    let draft = match problem {
        Problem::Missing(blob) => match contents.absent.get(&blob.digest) {
            Some(path) => Draft::new(Code::BlobMissing, message)
                .symptom(not_found(blob.kind, path))
                .fix("save the image again"),
            None if contents.has_misnamed(blob.digest) => problem
                .word_as(message)
                .cause("it is a link, and an importer reads only files")
                .fix("pack the archive with tar -h"),
            None => problem.word_as(message).fix("pull the image again, and save it again"),
        },
        Problem::Corrupt(..) => problem.word_as(message).fix("copy or save the archive again"),
        _ => problem.word_as(message),
    };
    match part {
        Part::Dropped if problem.is_of_platform() => draft
            .severity(Severity::Error)
            .cause("the importer drops an entry with another platform")
            .symptom("image might be filtered out"),
        Part::Wanted | Part::Dropped | Part::OtherPlatform(_) => draft,
        Part::Artifact(name) => draft.cause(format!(
            "it is part of the artifact {}",
            name.as_deref().unwrap_or("with no name")
        )),
        Part::Pushed => draft.cause("it is for another platform, which is pushed with the image"),
        Part::Unused => draft.cause("no image that was verified needs it"),
    }
}

/// A file of a docker-save archive is known by its path.
pub fn message_of(problem: &Problem, contents: &Contents) -> String {
    if let Problem::Missing(blob) = problem
        && let Some(path) = contents.absent.get(&blob.digest)
    {
        return format!("{} {path} is missing", blob.kind);
    }
    problem.message()
}

/// What containerd says of a `path` in `manifest.json` that it does not find.
pub fn not_found(kind: BlobType, path: &str) -> String {
    let what = if kind == BlobType::Config { "image config" } else { "layer" };
    format!("{what} {path:?} not found")
}
