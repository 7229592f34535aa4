//! The reader that salvages a damaged bolt file, and the writer.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    assert!(imgverify_core::containerd::fuzz::salvage(bytes));
});
