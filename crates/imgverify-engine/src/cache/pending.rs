//! Layers that a watch holds open and has yet to record.
//!
//! containerd may have discarded such a layer already, so a scan waits for its entry. The mark is
//! a lock on an empty file: it ends with its process, however that ends.

use std::{
    fs::{File, TryLockError},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use super::{
    Cache,
    folder::{Folder, PARTIAL},
};
use crate::{Digest, Result, Run};

const POLL: Duration = Duration::from_millis(20);

/// Says that the entry of one layer is on its way, until it is dropped.
#[derive(Debug)]
pub struct Pending {
    folder: Folder,
    name: String,
    _lock: File,
}

impl Pending {
    /// Marks the layer `diff_id` in the cache at `path`, if that can be written.
    pub fn new(path: &Path, diff_id: Digest) -> Option<Self> {
        let (folder, name) = (Folder::open(path).ok()?, name_of(diff_id));
        let lock = folder.touch(&name).ok()?;
        lock.try_lock_shared().ok()?;
        Some(Self { folder, name, _lock: lock })
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.folder.remove(&self.name);
    }
}

/// Pruning removes one that a killed run has left, as it does any partial file.
fn name_of(diff_id: Digest) -> String {
    format!("{PARTIAL}{}", diff_id.hex())
}

impl Cache {
    /// Waits while the layer `diff_id` is pending, at most until `deadline`.
    pub fn wait_for(&self, diff_id: Digest, deadline: Instant, run: &Run) -> Result<()> {
        let Some(folder) = self.folder() else { return Ok(()) };
        let Ok(mark) = folder.open_file(&name_of(diff_id)) else { return Ok(()) };
        while matches!(mark.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < deadline
        {
            run.proceed()?;
            thread::sleep(POLL);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    #[test]
    fn a_scan_waits_only_while_the_layer_is_pending() {
        let folder = tempfile::tempdir().unwrap();
        let run = Run::new(&Options::default().cache(folder.path()));
        let (cache, layer) = (run.cache().unwrap(), Digest::of(b"layer"));
        let waits_out = |diff_id, limit| {
            let deadline = Instant::now() + limit;
            cache.wait_for(diff_id, deadline, &run).unwrap();
            Instant::now() >= deadline
        };
        let long = Duration::from_secs(60);

        let pending = Pending::new(folder.path(), layer).unwrap();
        assert!(waits_out(layer, Duration::from_millis(200)));
        assert!(!waits_out(Digest::of(b"another"), long));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(POLL * 3);
                drop(pending);
            });
            assert!(!waits_out(layer, long));
        });
        let files = folder.path().join("v1");
        assert_eq!(files.read_dir().unwrap().count(), 0);

        File::create(files.join(name_of(layer))).unwrap();
        assert!(!waits_out(layer, long), "a watch that was killed holds nothing up");
    }
}
