//! Damage to a file that a layer source reads from.

use serde::{Deserialize, Serialize};

use crate::{
    Code,
    report::{Draft, Origin},
};

/// What is wrong with one file of a [`LayerSource`](super::LayerSource).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Damage {
    kind: DamageKind,
    file: String,
    message: String,
}

/// How a file of a source is damaged. It decides the code of the finding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DamageKind {
    /// It ends early.
    Truncated,
    /// It has wrong bytes, or lacks a blob.
    Corrupt,
    /// It holds no image.
    NotImage,
    /// It could not be read, so nothing is known of it.
    Unread,
}

impl Damage {
    /// Damage to `file`, which `message` describes in one line. Neither may hold a secret.
    pub fn new(kind: DamageKind, file: impl Into<String>, message: impl Into<String>) -> Self {
        Self { kind, file: file.into(), message: message.into() }
    }
}

/// The finding is of the file, and says nothing against the node's own copy of a blob.
pub fn word(Damage { kind, file, message }: &Damage) -> Draft {
    let code = match kind {
        DamageKind::Truncated => Code::ArchiveTruncated,
        DamageKind::Corrupt => Code::ArchiveCorrupt,
        DamageKind::NotImage => Code::ArchiveNotImage,
        DamageKind::Unread => {
            let draft = Draft::new(Code::Unverified, format!("the archive {file} was not checked"));
            return draft.cause(message).location(file);
        }
    };
    Draft::new(code, message)
        .origin(Origin::Node)
        .location(file)
        .cause("this node imports its images from that file, and mends them from it")
        .fix("copy it here again; until then remove no image, as the node may have the last copy")
}
