//! Shell scripts.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    imgverify_start::fuzz::script(bytes);
});
