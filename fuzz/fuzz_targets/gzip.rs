//! The gzip decoder, which must take and refuse what zlib does.
#![no_main]

use std::io::{BufReader, Read};

/// The bytes that `decoder` gives, unless it fails.
fn decoded(mut decoder: impl Read) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    decoder.read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Only Go takes no member at all for a stream.
    let Some(last) = bytes.last() else { return };
    let expected = decoded(flate2::bufread::MultiGzDecoder::new(bytes));
    for capacity in [usize::from(*last) + 1, bytes.len()] {
        let input = BufReader::with_capacity(capacity, bytes);
        assert!(decoded(imgverify_engine::layer::codec::gzip(input)) == expected);
    }
});
