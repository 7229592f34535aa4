//! The layer pass, applying a layer, and the start check.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    imgverify_start::fuzz::layer(&imgverify_fuzz::sealed(bytes));
});
