//! Damage to a file that a layer source reads from.

use serde::{Deserialize, Serialize};

/// What is wrong with one file of a [`LayerSource`](super::LayerSource).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Damage {
    pub(super) kind: DamageKind,
    pub(super) file: String,
    pub(super) message: String,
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
