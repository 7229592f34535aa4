//! Host name lookups in the static build.

use std::ffi::{c_char, c_int};

#[allow(unsafe_code)]
unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Keeps a static glibc to /etc/hosts and DNS, which it has built in. For any other service in
/// nsswitch.conf it would load the host's module, which is built for another glibc and can crash it.
#[allow(unsafe_code)]
pub fn use_built_in_services() {
    if cfg!(target_feature = "crt-static") {
        // SAFETY: both are C strings that live forever, and no other thread has started.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
