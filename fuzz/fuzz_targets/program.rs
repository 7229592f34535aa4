//! Scripts, ELF files and `ld.so.cache`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    imgverify_start::fuzz::program(bytes);
});
