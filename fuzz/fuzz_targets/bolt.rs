//! The bolt reader, and the records in meta.db.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    imgverify_core::containerd::fuzz::bolt(bytes);
});
