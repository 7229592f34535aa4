//! The outer decoders, the tar reader, the importer rules and the image walk.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let archive =
        imgverify::Archive::from_reader(std::io::Cursor::new(imgverify_fuzz::sealed(bytes)));
    let _ = archive.verify(&imgverify::Options::default().jobs(1));
});
