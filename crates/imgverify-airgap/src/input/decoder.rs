//! The decoders for an archive's outer compression.

use std::io::{self, BufRead, Read};

use imgverify_engine::{
    Limit,
    layer::{Compression, codec},
};

/// Decodes every member or frame of `input`. zstd raises `largest_window` as its frames go by.
pub fn decoder<'a>(
    compression: Compression,
    input: impl BufRead + 'a,
    largest_window: &'a mut u64,
) -> io::Result<Box<dyn Read + 'a>> {
    Ok(match compression {
        Compression::None => Box::new(input),
        Compression::Gzip => Box::new(codec::gzip(input)),
        Compression::Zstd => Box::new(codec::Zstd::new(input, largest_window)?),
        Compression::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
        Compression::Lz4 => Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(input))),
        Compression::Xz => {
            // The decoder needs a little beyond its dictionary.
            let kibibytes = (Limit::DecoderMemory.value() >> 10) as u32 + 1024;
            Box::new(Xz(lzma_rust2::XzReader::new_mem_limit(input, true, kibibytes)))
        }
    })
}

/// lz4_flex reports the end of the input after each frame, and refuses skippable ones.
struct Lz4<R: BufRead>(lz4_flex::frame::FrameDecoder<R>);

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Ok(0) if !buffer.is_empty() && !self.0.get_mut().fill_buf()?.is_empty() => {}
                Err(error) => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                    Some(&lz4_flex::frame::Error::SkippableFrame(size)) => {
                        imgverify_engine::layer::tar::discard(self.0.get_mut(), size.into())?;
                    }
                    _ => return Err(error),
                },
                read => return read,
            }
        }
    }
}

/// Gives the memory limit its name.
struct Xz<R: Read>(lzma_rust2::XzReader<R>);

impl<R: Read> Read for Xz<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => io::Error::other(Limit::DecoderMemory),
            _ => error,
        })
    }
}
