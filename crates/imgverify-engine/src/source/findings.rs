//! The wording of damage to a source.

use super::{Damage, DamageKind};
use crate::{
    Code,
    report::{Draft, Origin},
};

/// The finding is of the file, and says nothing against the node's own copy of a blob.
pub fn word_damage(Damage { kind, file, message }: &Damage) -> Draft {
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
