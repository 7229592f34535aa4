//! The record of what the repairs at boot have done to a store.

use std::{os::unix::fs::MetadataExt, path::Path, time::UNIX_EPOCH};

use super::{Cache, Key};
use crate::{
    Digest,
    report::{BootRepairs, repair::Step},
};

/// The root's path is not part of it, since a pod reaches the same store below `/host`.
fn key_of(root: &Path) -> Option<Key> {
    let folder = root.metadata().ok()?;
    let created = folder.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let identity = format!("{} {}", folder.ino(), created.unwrap_or_default().as_nanos());
    Some(Key::BootRepairs(Digest::of(identity.as_bytes())))
}

impl Cache {
    /// The repairs at boot of the store in `root`, if it has had any.
    pub fn boot_repairs(&self, root: &Path) -> Option<BootRepairs> {
        self.read(key_of(root)?, |file| Ok(serde_json::from_slice(&file.bytes()?)?)).found()
    }

    /// Records a repair of the store in `root` that has carried out `steps`, and why it failed.
    pub fn add_boot_repair(&self, root: &Path, steps: &[Step], error: Option<String>) {
        let Some(key) = key_of(root) else { return };
        let mut repairs = self.boot_repairs(root).unwrap_or_default();
        repairs.add(steps, error);
        self.write(key, |file| file.bytes(&serde_json::to_vec(&repairs)?));
    }
}
