//! Which pages of a file are not in the page cache, so that they can be dropped again after a read.

use std::{collections::VecDeque, fs::File, num::NonZero, ops::Range, os::fd::AsRawFd, ptr};

use nix::libc;
use rustix::fs::{self, Advice};

/// How much is mapped at once. It fits any 32-bit address space.
const MAPPING: u64 = 64 << 20;
/// Pages are dropped in aligned steps of this size: the kernel keeps a large folio that is only partly named.
const STEP: u64 = 8 << 20;
/// `cachestat`, which came with Linux 6.5. Every architecture of a release has this number.
const SYS_CACHESTAT: libc::c_long = 451;
/// The `f_type` of ext4, XFS and btrfs. On overlayfs, for one, `cachestat` counts the pages of the
/// wrong inode.
const COUNTED: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];

/// The parts of a file that were not cached, in order.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Uncached(VecDeque<Range<u64>>);

impl Uncached {
    /// Looks at `range`. It must do so before the first read, which makes the kernel read ahead.
    ///
    /// Pages that the kernel does not tell of count as cached, and are left alone.
    pub(super) fn of(file: &File, range: Range<u64>) -> Self {
        let page = page_size() as u64;
        let start = range.start - range.start % page;
        let pages = range.end.saturating_sub(start).div_ceil(page);
        let size = pages.saturating_mul(page);
        // For a small file, a mapping costs more than the read. As a rule none is needed.
        match count_cached(file, start, size) {
            Some(0) => {
                let all = start..start.saturating_add(size);
                Self(VecDeque::from([all]))
            }
            Some(cached) if cached == pages => Self(VecDeque::new()),
            _ => Self::by_mapping(file, start..range.end),
        }
    }

    /// `range` starts at a page.
    fn by_mapping(file: &File, range: Range<u64>) -> Self {
        let page = page_size() as u64;
        let mut parts: VecDeque<Range<u64>> = VecDeque::new();
        let mut offset = range.start;
        while offset < range.end {
            let size = (range.end - offset).min(MAPPING);
            let Some(pages) = cached_pages(file, offset, size as usize) else { break };
            for state in pages {
                if state & 1 == 0 {
                    match parts.back_mut() {
                        Some(last) if last.end == offset => last.end += page,
                        _ => parts.push_back(offset..offset + page),
                    }
                }
                offset += page;
            }
        }
        Self(parts)
    }

    /// The parts of `range` that were cached.
    pub(super) fn others_in(&self, mut range: Range<u64>) -> Vec<Range<u64>> {
        let first = self.0.partition_point(|part| part.end <= range.start);
        let mut others = Vec::new();
        for part in self.0.range(first..).take_while(|part| part.start < range.end) {
            if range.start < part.start {
                others.push(range.start..part.start);
            }
            range.start = part.end;
        }
        if !range.is_empty() {
            others.push(range);
        }
        others
    }

    /// Drops what has been read on the way to `position`, so that a huge file displaces nothing.
    pub(super) fn drop_behind(&mut self, file: &File, position: u64) {
        self.drop_before(file, position - position % STEP);
    }

    pub(super) fn drop_all(&mut self, file: &File) {
        self.drop_before(file, u64::MAX);
    }

    fn drop_before(&mut self, file: &File, limit: u64) {
        while let Some(part) = self.0.front_mut()
            && part.start < limit
        {
            let end = part.end.min(limit);
            // It is only advice, and what was read is right either way.
            let _ = fs::fadvise(file, part.start, NonZero::new(end - part.start), Advice::DontNeed);
            part.start = end;
            if part.is_empty() {
                self.0.pop_front();
            }
        }
    }

    #[cfg(test)]
    pub(super) fn ranges(&self) -> Vec<Range<u64>> {
        self.0.iter().cloned().collect()
    }
}

#[allow(unsafe_code, reason = "a call into libc")]
fn page_size() -> usize {
    // SAFETY: sysconf takes no pointer, and Linux always knows this value.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// How many pages of `size` bytes from `offset` are cached, if the kernel can count them.
#[allow(unsafe_code, reason = "cachestat has no safe wrapper")]
fn count_cached(file: &File, offset: u64, size: u64) -> Option<u64> {
    // A size of zero would stand for the rest of the file.
    if size == 0 || !COUNTED.contains(&(fs::fstatfs(file).ok()?.f_type as u32)) {
        return None;
    }
    let (range, mut counts) = ([offset, size], [0u64; 5]);
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`.
    let status = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0u32)
    };
    (status == 0).then_some(counts[0])
}

/// A byte for each page of `size` bytes from `offset`, whose lowest bit says that it is cached.
#[allow(unsafe_code, reason = "mincore takes a mapping, and has no safe wrapper")]
fn cached_pages(file: &File, offset: u64, size: usize) -> Option<Vec<u8>> {
    let mut pages = vec![0; size.div_ceil(page_size())];
    let (descriptor, offset) = (file.as_raw_fd(), offset.try_into().ok()?);
    // SAFETY: the kernel chooses the address, so no memory of ours is replaced. The mapping can be
    // neither read nor written, and is gone before the block ends. `pages` has a byte for each page.
    let status = unsafe {
        let address = libc::mmap64(
            ptr::null_mut(),
            size,
            libc::PROT_NONE,
            libc::MAP_SHARED,
            descriptor,
            offset,
        );
        if address == libc::MAP_FAILED {
            return None;
        }
        let status = libc::mincore(address, size, pages.as_mut_ptr());
        libc::munmap(address, size);
        status
    };
    (status == 0).then_some(pages)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn counting_gives_what_a_mapping_does() {
        let (page, program) = (page_size() as u64, std::env::current_exe().unwrap());
        let mut file = tempfile::tempfile_in(program.parent().unwrap()).unwrap();
        let size = 2 * STEP + 5;
        file.write_all(&vec![1; size as usize]).unwrap();
        file.sync_all().unwrap();
        let ranges =
            [0..0, 0..1, 0..size, 0..size + page, page..3 * page, STEP..STEP + 9, size - 5..size];
        // All is cached at first, then only the first half, and then nothing.
        for dropped_from in [3 * STEP, STEP, 0] {
            fs::fadvise(&file, dropped_from, None, Advice::DontNeed).unwrap();
            for range in ranges.clone() {
                let before = Uncached::by_mapping(&file, range.clone());
                let counted = Uncached::of(&file, range.clone());
                // A kernel with proactive reclaim drops pages by itself now and then.
                let has_changed = before != Uncached::by_mapping(&file, range.clone());
                assert!(counted == before || has_changed, "{dropped_from}, {range:?}");
            }
        }
        assert_eq!(Uncached::of(&file, 7..9).0.front(), Some(&(0..page)));
    }
}
