//! The wording of an image's problems. A source adds where the blob lies, and how to replace it.

use std::collections::BTreeSet;

use super::{BlobType, Layer, LayerFault, Mismatch, PlatformProof, PlatformStop, Problem};
use crate::{
    Code, Digest, Platform, Severity,
    fs::{idmap::Unmapped, path},
    report::{Draft, Origin, text},
    rootfs::{Refusal, Why},
};

impl Problem {
    /// What is wrong, in one line.
    pub fn message(&self) -> String {
        match self {
            Self::Missing(blob) => format!("{blob} is missing"),
            Self::Corrupt(blob, Mismatch::Size(0)) => format!("{blob} is empty"),
            Self::Corrupt(blob, Mismatch::Size(_)) => format!("{blob} has the wrong size"),
            Self::Corrupt(blob, Mismatch::Digest(_)) => format!("{blob} has changed"),
            Self::MisstatedSize(blob, _) => {
                format!("{blob} is intact, but its descriptor states another size")
            }
            Self::InvalidDescriptor { kind, digest } => match self.blob() {
                Some(digest) => format!("{kind} {} is invalid", digest.short()),
                None => format!("{kind} {digest:?} is invalid"),
            },
            Self::InvalidDocument { kind, digest, .. } => {
                format!("{kind} {} is invalid", digest.short())
            }
            Self::NotSha256 { kind, digest } => {
                format!("{kind} {digest} is not named by SHA-256, so it was not checked")
            }
            Self::Encrypted => {
                "the image's layers are encrypted, so only their digests were checked".into()
            }
            Self::Erofs => {
                "the image has erofs layers, so only their digests were checked, not their files"
                    .into()
            }
            Self::NoPlatform { wanted, found, .. } => {
                format!("no image for {wanted}, only for {}", some_or_none(found))
            }
            Self::WrongPlatform { in_config, .. } => {
                format!("the image is labelled {in_config}, and is run all the same")
            }
            Self::Layer(layer, LayerFault::DiffId(_)) => wrong_diff_id(layer.diff_id),
            Self::ErofsDiffId { expected, .. } => wrong_diff_id(*expected),
            Self::Refused(diff_id, Refusal { why: Why::Limit(limit), .. }) => format!(
                "layer {} is past the {limit}, so its files were not checked",
                diff_id.short()
            ),
            Self::Layer(Layer { diff_id, .. }, _) | Self::Refused(diff_id, _) => {
                format!("layer {} cannot be unpacked", diff_id.short())
            }
            Self::UnmappedOwner { path, owner: Unmapped { uid, gid, .. }, .. } => {
                format!("{} is owned by {uid}:{gid}, beyond the subordinate ids", path::show(path))
            }
        }
    }

    /// The finding.
    pub fn word(&self) -> Draft {
        self.word_as(self.message())
    }

    /// The finding, with a `message` that says more than [`message`](Self::message) does.
    pub fn word_as(&self, message: String) -> Draft {
        let new = |code| match self.blob() {
            Some(blob) => Draft::new(code, message).blob(blob),
            None => Draft::new(code, message),
        };
        let bytes = |size: u64| text::count(size, "byte");
        let rebuild = "build or save the image again";
        match self {
            Self::Missing(blob) => new(Code::BlobMissing).symptom(not_found(blob.digest)),
            Self::Corrupt(blob, Mismatch::Size(size)) => {
                new(Code::BlobCorrupt).expected(bytes(blob.size)).found(bytes(*size))
            }
            Self::Corrupt(blob, Mismatch::Digest(found)) => {
                new(Code::BlobCorrupt).expected(blob.digest).found(found)
            }
            Self::MisstatedSize(blob, size) => new(Code::ManifestInvalid)
                .severity(Severity::Warning)
                .origin(Origin::Image)
                .cause("containerd imports and runs it, but a push or a pull compares the sizes")
                .expected(bytes(blob.size))
                .found(bytes(*size))
                .fix("save the image again with a current tool"),
            Self::InvalidDescriptor { .. } => new(Code::ManifestInvalid)
                .cause("its descriptor has an invalid digest or size")
                .fix(rebuild),
            Self::InvalidDocument { kind: BlobType::Config, why, .. } => {
                new(Code::ConfigInvalid).cause(why).fix(rebuild)
            }
            Self::InvalidDocument { why, .. } => new(Code::ManifestInvalid).cause(why).fix(rebuild),
            Self::NotSha256 { .. } => new(Code::Unverified).fix(
                "copy the image with SHA-256 digests; containerd imports no others from an archive",
            ),
            Self::Encrypted | Self::Erofs => new(Code::Unverified),
            Self::NoPlatform { wanted, found, stop } => new(Code::PlatformMissing)
                .expected(wanted)
                .found(some_or_none(found))
                .symptom(match stop {
                    PlatformStop::NotListed => {
                        "no match for platform in manifest: not found".into()
                    }
                    PlatformStop::ManifestAbsent(digest) => not_found(*digest),
                    PlatformStop::Exec => "exec format error".into(),
                })
                .fix(format!(
                    "get the {wanted} image; to check one for another machine, give --platform"
                )),
            Self::WrongPlatform { in_config, runs_on, shown_by } => {
                let reason = match shown_by {
                    PlatformProof::Index => "containerd trusts the index, which lists it for",
                    PlatformProof::Program => {
                        "containerd does not check a single manifest's platform, and its program is for"
                    }
                };
                new(Code::PlatformMissing)
                    .severity(Severity::Warning)
                    .cause(format!("{reason} {runs_on}"))
                    .expected(runs_on)
                    .found(in_config)
                    .fix(format!("build it with --platform {runs_on}; some tools go by the label"))
            }
            Self::Layer(layer, fault) => {
                let draft = match fault {
                    LayerFault::NotPlain(compression) => new(Code::LayerInvalid)
                        .cause(format!("it is {compression}, and its media type says plain tar"))
                        .symptom("archive/tar: invalid tar header"),
                    LayerFault::DiffId(found) => {
                        diff_ids(new(Code::DiffIdMismatch), layer.diff_id, *found)
                    }
                    LayerFault::Invalid(why) => {
                        new(Code::LayerInvalid).cause(why).symptom("failed to extract layer")
                    }
                };
                draft
                    .layer(layer.diff_id)
                    .fix("copy or save the image again; if that does not help, build it again")
            }
            Self::ErofsDiffId { expected, found } => {
                diff_ids(new(Code::DiffIdMismatch), *expected, *found).layer(*expected)
            }
            Self::Refused(diff_id, Refusal { why: Why::Limit(_), .. }) => {
                new(Code::Unverified).layer(*diff_id)
            }
            Self::Refused(diff_id, Refusal { why: Why::Invalid(why), path }) => {
                new(Code::LayerInvalid)
                    .cause(format!("{}: {why}", path::show(path)))
                    .layer(*diff_id)
                    .path(path)
                    .symptom("failed to extract layer")
                    .fix("build the image again")
            }
            Self::UnmappedOwner { diff_id, path, owner } => {
                let (shown, Unmapped { uid, gid, .. }) = (path::show(path), owner);
                owner.explain(new(Code::IdmapTooSmall)).layer(*diff_id).path(path).symptom(format!(
                    "failed to Lchown {shown:?} for UID {uid}, GID {gid}: invalid argument"
                ))
            }
        }
    }
}

impl Unmapped {
    /// The finding, if these are the ids of a process.
    pub fn word(&self) -> Draft {
        let message = format!("the user {}:{} is beyond the subordinate ids", self.uid, self.gid);
        self.explain(Draft::new(Code::IdmapTooSmall, message))
            .symptom("unable to setup user: invalid argument")
    }

    fn explain(&self, draft: Draft) -> Draft {
        draft
            .expected(text::count(self.uid.max(self.gid), "subordinate id"))
            .found(text::grouped(self.subordinate_ids))
            .fix("raise the count in /etc/subuid and /etc/subgid and restart the daemon, or use smaller ids in the image")
    }
}

fn not_found(digest: Digest) -> String {
    format!("content digest {digest}: not found")
}

fn wrong_diff_id(diff_id: Digest) -> String {
    format!("layer {} does not match its diff ID", diff_id.short())
}

fn diff_ids(draft: Draft, expected: Digest, found: Digest) -> Draft {
    draft.expected(expected).found(found).symptom("wrong diff id calculated on extraction")
}

fn some_or_none(platforms: &BTreeSet<Platform>) -> String {
    if platforms.is_empty() { "none".into() } else { text::some_of(platforms, 20) }
}
