//! A layer's tar without the bytes of its files: the headers and the padding, as tar-split keeps them.
//!
//! With the files of a snapshot, they give the layer back bit for bit. docs/reference.md gives the
//! format, which is promised to users.

use std::{
    io::{self, BufRead, Read},
    ops::Range,
};

use crate::{
    Digest,
    cache::{
        Cache, Key,
        record::{Decoder, Encoder, damaged},
    },
};

/// The bytes that are compressed as one zstd frame.
const FRAME: usize = 128 << 10;
const LEVEL: i32 = 1;
/// The most memory that the headers of one layer may take. It is enough for two million files.
const BOUND: usize = 128 << 20;

/// All of a layer's tar but the bytes of its files.
#[derive(Debug, Default)]
pub struct Headers {
    frames: Vec<Vec<u8>>,
    gaps: Vec<Gap>,
}

/// A place where the tar has bytes of a file. A sparse file has several.
#[derive(Debug)]
struct Gap {
    /// How many bytes of the frames lie between the gap before and this one.
    after: u64,
    entry: u32,
    /// The bytes of that entry's file.
    range: Range<u64>,
}

impl Headers {
    /// Those of the layer `diff_id`, if the cache has them.
    pub fn load(cache: &Cache, diff_id: Digest) -> Option<Self> {
        let headers = cache.read(Key::Headers(diff_id), Self::decode).found()?;
        if headers.frames.is_empty() { None } else { Some(headers) }
    }

    /// Whether a pass over the layer `diff_id` would add them to the cache.
    pub fn are_lacking(cache: &Cache, diff_id: Digest) -> bool {
        cache.would_keep(Key::Headers(diff_id))
    }

    pub(super) fn store(&self, cache: &Cache, diff_id: Digest) {
        cache.keep(Key::Headers(diff_id), |out| self.encode(out));
    }

    fn encode(&self, out: &mut Encoder<'_>) -> io::Result<()> {
        out.number(self.frames.len() as u64)?;
        for frame in &self.frames {
            out.bytes(frame)?;
        }
        out.number(self.gaps.len() as u64)?;
        for Gap { after, entry, range } in &self.gaps {
            for number in [*after, u64::from(*entry), range.start, range.end] {
                out.number(number)?;
            }
        }
        Ok(())
    }

    fn decode(input: &mut Decoder) -> io::Result<Self> {
        let mut headers = Self::default();
        for _ in 0..input.number::<u64>()? {
            headers.frames.push(input.bytes()?);
        }
        for _ in 0..input.number::<u64>()? {
            let (after, entry) = (input.number()?, input.number()?);
            let range: Range<u64> = input.number()?..input.number()?;
            if range.is_empty() {
                return Err(damaged());
            }
            headers.gaps.push(Gap { after, entry, range });
        }
        Ok(headers)
    }

    /// The layer's tar. `open` reads the file of an entry, from the start of a range. Only the
    /// diff ID can tell whether it gave the right bytes.
    pub fn join<R: Read>(&self, open: impl FnMut(u32, Range<u64>) -> io::Result<R>) -> impl Read {
        Joined {
            frames: &self.frames,
            gaps: &self.gaps,
            open,
            frame: io::Cursor::default(),
            since_gap: 0,
            body: None,
        }
    }
}

struct Joined<'a, F, R> {
    /// Those that are still to come.
    frames: &'a [Vec<u8>],
    gaps: &'a [Gap],
    open: F,
    frame: io::Cursor<Vec<u8>>,
    since_gap: u64,
    /// What is left of the current gap.
    body: Option<io::Take<R>>,
}

impl<F: FnMut(u32, Range<u64>) -> io::Result<R>, R: Read> Read for Joined<'_, F, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !buffer.is_empty() {
            if let Some(body) = self.body.as_mut().filter(|body| body.limit() > 0) {
                return match body.read(buffer)? {
                    0 => Err(io::ErrorKind::UnexpectedEof.into()),
                    size => Ok(size),
                };
            }
            let until_gap = self.gaps.first().map_or(u64::MAX, |gap| gap.after - self.since_gap);
            if until_gap == 0
                && let Some(Gap { entry, range, .. }) = self.gaps.split_off_first()
            {
                self.body = Some((self.open)(*entry, range.clone())?.take(range.end - range.start));
                self.since_gap = 0;
                continue;
            }
            let size = self.frame.by_ref().take(until_gap).read(buffer)?;
            self.since_gap += size as u64;
            if size > 0 {
                return Ok(size);
            }
            let Some(frame) = self.frames.split_off_first() else { break };
            self.frame = io::Cursor::new(zstd::bulk::decompress(frame, FRAME)?);
        }
        Ok(0)
    }
}

/// Collects the headers of a tar as it is consumed.
#[derive(Default)]
struct Recording {
    headers: Headers,
    /// What is not compressed yet.
    frame: Vec<u8>,
    since_gap: u64,
    /// How many of the next bytes are a file's.
    left_out: u64,
    /// The memory that `headers` take.
    size: usize,
}

impl Recording {
    fn add(&mut self, bytes: &[u8]) {
        let skipped = self.left_out.min(bytes.len() as u64);
        self.left_out -= skipped;
        let mut rest = &bytes[skipped as usize..];
        self.since_gap += rest.len() as u64;
        while !rest.is_empty() && self.size <= BOUND {
            let (part, later) = rest.split_at(rest.len().min(FRAME - self.frame.len()));
            self.frame.extend_from_slice(part);
            rest = later;
            if self.frame.len() == FRAME {
                self.end_frame();
            }
        }
    }

    fn end_frame(&mut self) {
        match zstd::bulk::compress(&self.frame, LEVEL) {
            Ok(mut frame) => {
                frame.shrink_to_fit();
                self.size += frame.len();
                self.headers.frames.push(frame);
            }
            Err(_) => self.size = BOUND + 1,
        }
        self.frame.clear();
    }
}

/// Passes a tar through, and keeps its headers if it is asked to.
pub(super) struct Splitter<R> {
    input: R,
    recording: Option<Recording>,
}

impl<R: BufRead> Splitter<R> {
    pub(super) fn new(input: R, keeps_headers: bool) -> Self {
        Self { input, recording: keeps_headers.then(Recording::default) }
    }

    /// Says that the next bytes are these ranges of the file of `entry`.
    pub(super) fn leave_out(&mut self, entry: u32, ranges: Vec<Range<u64>>) {
        let Some(recording) = self.recording.as_mut().filter(|own| own.size <= BOUND) else {
            return;
        };
        for range in ranges {
            recording.left_out += range.end - range.start;
            recording.size += size_of::<Gap>();
            let after = std::mem::take(&mut recording.since_gap);
            recording.headers.gaps.push(Gap { after, entry, range });
        }
    }

    /// Stops keeping headers, as the stream is no tar.
    pub(super) fn give_up(&mut self) {
        self.recording = None;
    }

    /// Headers past the bound come out empty. Storing that keeps later scans from trying again.
    pub(super) fn finish(self) -> Option<Headers> {
        let mut recording = self.recording?;
        recording.end_frame();
        Some(if recording.size <= BOUND { recording.headers } else { Headers::default() })
    }
}

impl<R: BufRead> BufRead for Splitter<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.input.fill_buf()
    }

    fn consume(&mut self, size: usize) {
        // The bytes are in the input's buffer, so this reads nothing.
        if size > 0
            && let Some(recording) = &mut self.recording
            && let Ok(bytes) = self.input.fill_buf()
        {
            recording.add(&bytes[..size]);
        }
        self.input.consume(size);
    }
}

impl<R: BufRead> Read for Splitter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.fill_buf()?.read(buffer)?;
        self.consume(size);
        Ok(size)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use testkit::{Layer, image::gzip};

    use super::*;
    use crate::{
        Options, Run,
        layer::{Bodies, Pass, tar},
    };

    /// By entry, the bytes of each file, as a snapshot would have them.
    #[derive(Default)]
    struct Files(HashMap<u32, Vec<u8>>, u32);

    impl Bodies for Files {
        fn begin(&mut self, index: u32, _: &[u8], _: &tar::Header) {
            self.1 = index;
        }

        fn chunk(&mut self, bytes: &[u8]) {
            self.0.entry(self.1).or_default().extend(bytes);
        }

        fn end(&mut self) {}
    }

    fn split(blob: &[u8]) -> (Headers, Files) {
        let (folder, mut files) = (tempfile::tempdir().unwrap(), Files::default());
        let run = Run::new(&Options::default().cache(folder.path()));
        let scan = Pass::new(&run, blob.len() as u64).scan(&mut { blob }, Some(&mut files));
        let (cache, diff_id) = (run.cache().unwrap(), scan.unwrap().unwrap().diff_id.unwrap());
        assert!(!Headers::are_lacking(cache, diff_id));
        (Headers::load(cache, diff_id).unwrap(), files)
    }

    fn join(headers: &Headers, files: &Files) -> io::Result<Vec<u8>> {
        let mut tar = Vec::new();
        let open = |entry, range: Range<u64>| Ok(&files.0[&entry][range.start as usize..]);
        headers.join(open).read_to_end(&mut tar)?;
        Ok(tar)
    }

    /// A file of 5,000 bytes with two extents.
    fn sparse() -> Vec<u8> {
        let mut tar = ::tar::Builder::new(Vec::new());
        let records = [
            ("GNU.sparse.size", "5000"),
            ("GNU.sparse.numblocks", "2"),
            ("GNU.sparse.map", "1024,512,4096,904"),
        ];
        tar.append_pax_extensions(records.map(|(key, value)| (key, value.as_bytes()))).unwrap();
        let mut header = ::tar::Header::new_ustar();
        header.set_size(512 + 904);
        tar.append_data(&mut header, "sparse", &b"hunter2.".repeat(177)[..]).unwrap();
        tar.into_inner().unwrap()
    }

    #[test]
    fn every_form_of_tar_comes_back_bit_for_bit_and_no_file_is_kept() {
        let mut many = Layer::new();
        for number in 0..600 {
            many = many.file(format!("{number:0120}"), "hunter2".repeat(number));
        }
        let odd = Layer::new()
            .file(".", "the root")
            .file("a", "hunter2")
            .xattr("user.note", "x")
            .hard_link("b", "a")
            .file(".wh.gone", "a whiteout with a body")
            .file("a", "hunter2, again");
        let small = Layer::new().file("a", "hunter2").tar();
        let tars = [
            many.tar(),
            odd.tar(),
            sparse(),
            Layer::new().tar(),
            Vec::new(),
            // No end marker, no padding either, and bytes after the marker.
            small[..1024].to_vec(),
            small[..519].to_vec(),
            [&small[..], &[0; 300_000], b"trailer"].concat(),
        ];
        for (number, tar) in tars.iter().enumerate() {
            for blob in [tar.clone(), gzip(tar)] {
                let (headers, files) = split(&blob);
                assert!(join(&headers, &files).unwrap() == *tar, "{number}");
                let kept = zstd::decode_all(&headers.frames.concat()[..]).unwrap();
                assert!(!String::from_utf8_lossy(&kept).contains("hunter2"), "{number}");
            }
        }
    }

    #[test]
    fn a_sparse_file_has_a_gap_for_each_extent() {
        let (headers, _) = split(&sparse());
        let gaps = headers.gaps.iter().map(|gap| (gap.after, gap.entry, gap.range.clone()));
        assert_eq!(Vec::from_iter(gaps), [(1536, 0, 1024..1536), (0, 0, 4096..5000)]);
    }

    #[test]
    fn a_file_that_ends_early_is_an_error() {
        let (headers, mut files) = split(&Layer::new().file("a", "bytes").tar());
        files.0.insert(0, b"byte".into());
        assert_eq!(join(&headers, &files).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
