//! Image names, platforms and the lines of checksum files.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    imgverify_start::fuzz::text(&String::from_utf8_lossy(bytes));
});
