//! The memory of the process.

/// Gives the system the pages that hold only freed memory. Call it when a stage has dropped much.
///
/// glibc keeps them for the thread that took them, and for small values only, so each stage of a
/// scan would otherwise add to the peak of the one before.
#[allow(unsafe_code, reason = "only the allocator knows which pages to pass to madvise")]
pub fn release_freed() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each arena that it looks at.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
