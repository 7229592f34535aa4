//! The space that files take, while they come and go.

use std::{collections::HashSet, path::Path};

use imgverify_engine::fs::{
    disk::{self, Folder},
    path,
};
use rustix::fs::{self, AtFlags, FileType, Stat};

/// Counts each inode once, over all the paths that it is given.
#[derive(Default)]
pub(super) struct Sizer {
    /// By device and number, the files that have several names.
    linked: HashSet<(u64, u64)>,
}

impl Sizer {
    /// The bytes of `top` and all below it. No link is followed, and no mount is entered. What is
    /// gone or cannot be read counts as empty.
    pub(super) fn measure(&mut self, top: &Path) -> u64 {
        let (Ok(own), Some(parent), Some(name)) = (fs::lstat(top), top.parent(), top.file_name())
        else {
            return 0;
        };
        let mut bytes = self.count(&own);
        let folder = Folder::Below(parent.into(), path::join(b"", name.as_encoded_bytes()));
        let mut pending = Vec::from_iter(is_directory(&own).then(Vec::new));
        while let Some(parent) = pending.pop() {
            let Ok(directory) = folder.open(&parent) else { continue };
            for name in disk::names(&directory).unwrap_or_default() {
                let Ok(stat) = fs::statat(&directory, &*name, AtFlags::SYMLINK_NOFOLLOW) else {
                    continue;
                };
                bytes = bytes.saturating_add(self.count(&stat));
                if is_directory(&stat) && stat.st_dev == own.st_dev {
                    pending.push(path::join(&parent, &name));
                }
            }
        }
        bytes
    }

    #[allow(clippy::unnecessary_cast)] // The types differ between architectures.
    fn count(&mut self, stat: &Stat) -> u64 {
        let has_other_names = !is_directory(stat) && stat.st_nlink > 1;
        if has_other_names && !self.linked.insert((stat.st_dev as u64, stat.st_ino as u64)) {
            return 0;
        }
        (stat.st_blocks as u64).saturating_mul(512)
    }
}

fn is_directory(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}
