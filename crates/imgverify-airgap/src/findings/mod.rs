//! The wording of what is wrong with an archive. The importers and the catalog have their own.

mod images;
mod not_image;

use imgverify_engine::{
    Code, Severity,
    oci::name,
    report::{Draft, text},
};

pub use self::{
    images::{message_of, not_found},
    not_image::message as not_image,
};
use crate::{
    checksum,
    contents::Contents,
    envelope::{Damage, Envelope},
    input::Input,
    outcome::{Loss, Problem},
    platforms::Misnamed,
};

const COPY_AGAIN: &str = "download or copy it again";

impl Problem {
    pub fn word(&self, input: &Input, contents: &Contents) -> Draft {
        let (name, envelope) = (input.name(), &contents.envelope);
        let draft = match self {
            Self::Image(problem, part) => images::word(problem, part, contents),
            Self::Catalog(problem) => problem.word(input),
            Self::Refused(refusal) => refusal.word(input, envelope),
            Self::Checksum(problem) => word_checksum(problem, &name),
            Self::Misnamed(problem) => word_misnamed(problem, &name),
            Self::Unreachable { names, ignores_tags: false } => name::unreachable(names),
            Self::Unreachable { names, ignores_tags: true } => name::unreachable(names)
                .cause("oci-layout makes the importer ignore the tags in manifest.json"),
            Self::PassedOver => {
                let message = format!("{name} is not an image archive, and importers pass over it");
                Draft::new(Code::ArchiveNotImage, message).severity(Severity::Note)
            }
            Self::NotImage => not_image::word(input, contents),
            Self::Damaged(loss) => word_damage(envelope, &name, loss),
            Self::Diverged => Draft::new(
                Code::ArchiveCorrupt,
                format!("{name} has other bytes in memory than on the disk"),
            )
            .cause("an import would read the page cache; faulty memory can change that")
            .fix("drop the page cache with sysctl vm.drop_caches=1, or copy the archive again"),
            Self::Joined => Draft::new(
                Code::Unverified,
                format!("another archive follows the end of {name}, and no importer reads it"),
            )
            .cause("two archives were joined, as cat does")
            .symptom("none: its images are just not there")
            .fix("keep them as separate files, or save all the images with one command"),
        };
        draft.location(name)
    }
}

/// Where the stream `name`, which does not reach its proper end, breaks.
pub fn where_it_breaks(envelope: &Envelope, name: &str) -> String {
    let byte = |offset: &u64| format!("byte {}", text::grouped(*offset));
    let cut = format!("{name} is cut short at {}", byte(&envelope.size));
    match &envelope.damage {
        None => format!("{cut}, between two members"),
        Some(Damage::Cut { inside: None }) => cut,
        Some(Damage::Cut { inside: Some(member) }) => {
            format!("{cut}, inside {}", String::from_utf8_lossy(member))
        }
        Some(Damage::Undecodable { before, .. }) => format!(
            "{name} is damaged before {}: its {} stream cannot be decoded",
            byte(before),
            envelope.compression
        ),
        Some(Damage::BadHeader { before }) => {
            format!("{name} is damaged just before {} of its tar", byte(before))
        }
    }
}

fn word_damage(envelope: &Envelope, name: &str, loss: &Loss) -> Draft {
    let new = |code| Draft::new(code, where_it_breaks(envelope, name)).fix(COPY_AGAIN);
    let draft = match &envelope.damage {
        Some(Damage::Undecodable { why, .. }) => new(Code::ArchiveCorrupt).symptom(why),
        Some(Damage::BadHeader { .. }) => {
            new(Code::ArchiveCorrupt).symptom("archive/tar: invalid tar header")
        }
        None | Some(Damage::Cut { .. }) => new(Code::ArchiveTruncated)
            .found(text::count(envelope.size, "byte"))
            .symptom("unexpected EOF")
            .fix(if envelope.size == u64::from(u32::MAX) {
                "copy it again, and not to FAT32, which holds no larger file"
            } else {
                COPY_AGAIN
            }),
    };
    let unindexed = "its index was not reached, so all its images are lost";
    match loss {
        Loss::Index(absent) if absent.is_empty() => draft.cause(unindexed),
        Loss::Index(absent) => draft.cause(format!("{unindexed}: {}", text::some_of(absent, 20))),
        Loss::Images(names) => draft.cause(format!("lost: {}", text::some_of(names, 20))),
        Loss::OtherBlobs => draft.cause("every image is whole, but other blobs are lost"),
        Loss::Import => draft.cause("every image is whole, but the import can fail"),
        Loss::Nothing => draft
            .severity(Severity::Warning)
            .cause("every image is whole, and importers do not notice"),
    }
}

fn word_checksum(problem: &checksum::Problem, name: &str) -> Draft {
    let unverified = |why: &str| {
        Draft::new(Code::Unverified, format!("the checksum of {name} was not checked: {why}"))
    };
    match problem {
        checksum::Problem::Folder => unverified("it is a folder"),
        checksum::Problem::Unlisted { list, names } => {
            let names = names.iter().map(|name| if name.is_empty() { "a bare hash" } else { name });
            unverified(&format!("{} has neither its name nor its checksum", list.display()))
                .found(text::some_of(names, 6))
                .fix("give the list of the same release and architecture")
        }
        checksum::Problem::Differs { list, found, expected, twin } => {
            let message = format!("{name} does not match {}", list.display());
            let draft = Draft::new(Code::ChecksumMismatch, message)
                .found(found)
                .fix("fetch the archive and the list again, from the same release");
            let Some(expected) = expected else {
                return draft.cause("no line of the list has its checksum");
            };
            let cause = twin.as_ref().map(|twin| format!("it has the checksum of {twin}"));
            draft.expected(expected).with(cause, Draft::cause)
        }
    }
}

fn word_misnamed(problem: &Misnamed, name: &str) -> Draft {
    let images = problem.images.iter().map(|own| own.as_deref().unwrap_or("an image with no name"));
    let images = text::some_of(images, 10);
    let promised = text::some_of(&problem.promised, 10);
    let found = text::some_of(&problem.found, 10);
    let message = format!("{name} is named for {promised}, and has {images} only for {found}");
    Draft::new(Code::PlatformMissing, message)
        .expected(&promised)
        .found(found)
        .symptom("exec format error")
        .fix(format!("save the images for {promised}; if the name is wrong, rename the file"))
}
