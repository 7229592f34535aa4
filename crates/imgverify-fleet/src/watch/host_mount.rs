//! Keeps the host's mounts read-only in a pod.
//!
//! A `readOnly` volume mount covers only its top mount. Kubernetes has `recursiveReadOnly`, but
//! refuses it together with `mountPropagation`, and without that the pod would hold on to the
//! volumes of other pods after they are unmounted. So the pod asks for propagation, and does this.

use std::{ffi::CString, io, os::unix::ffi::OsStrExt, path::Path};

use rustix::thread::UnshareFlags;

/// The folder at which the host's `/` is mounted, in a mount namespace that no one else uses.
#[derive(Debug)]
pub struct HostMount(CString);

impl HostMount {
    /// Moves this process to a copy of its mount namespace, so that no other process is affected.
    /// Mounts and unmounts still propagate to the copy. No thread may have started yet.
    ///
    /// # Errors
    /// Without `CAP_SYS_ADMIN`.
    pub fn isolate(folder: &Path) -> io::Result<Self> {
        let folder = CString::new(folder.as_os_str().as_bytes())?;
        #[allow(unsafe_code)]
        // SAFETY: only unsharing the file table can invalidate descriptors, and that is not asked for.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        Ok(Self(folder))
    }

    /// Makes the folder and every mount below it read-only. A mount that the host makes later
    /// arrives writable, so this is repeated before each scan.
    ///
    /// # Errors
    /// Before Linux 5.12, or if the folder is no mount point.
    pub fn make_read_only(&self) -> io::Result<()> {
        // struct mount_attr: attr_set, attr_clr, propagation and userns_fd.
        let attributes: [u64; 4] = [libc::MOUNT_ATTR_RDONLY, 0, 0, 0];
        #[allow(unsafe_code)]
        // SAFETY: mount_setattr has no wrapper. It only reads the path and the attributes, which
        // outlive the call and have the size that is given.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                libc::AT_FDCWD,
                self.0.as_ptr(),
                libc::AT_RECURSIVE,
                attributes.as_ptr(),
                size_of_val(&attributes),
            )
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}
