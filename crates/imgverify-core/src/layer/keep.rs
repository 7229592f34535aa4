//! Keeps what the start check may need from a file, as its bytes stream past.

use std::{borrow::Cow, ops::Range, sync::Arc};

use super::program::{self, Bytes, Program};

/// The largest text that the start check reads. containerd caps passwd and group at the same size.
pub(crate) const TEXT_SIZE: u64 = 10 << 20;
/// The largest text that is kept before anyone has asked for it.
const LIKELY_TEXT_SIZE: u64 = 1 << 20;
const HEAD: u64 = 4096;

/// What is known of a regular file's bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kept {
    /// Neither executable nor ELF.
    Data,
    Program(Arc<Program>),
    Whole(Arc<[u8]>),
    /// Not enough; another pass must keep these ranges too.
    Lacking(Vec<Range<u64>>),
}

impl Kept {
    /// Roughly the memory that it takes.
    pub(super) fn weight(&self) -> usize {
        let text = |text: &Vec<u8>| text.len() + 32;
        128 + match self {
            Self::Whole(bytes) => bytes.len(),
            Self::Program(program) => {
                let texts = program.elf.iter().flat_map(|elf| {
                    let single = [&elf.interpreter, &elf.soname, &elf.rpath, &elf.runpath]
                        .into_iter()
                        .flatten();
                    let versions = elf
                        .versions_needed
                        .iter()
                        .flat_map(|(library, version)| [library, version]);
                    single.chain(&elf.needed).chain(versions).chain(&elf.versions_defined)
                });
                256 + texts.chain([&program.head]).map(text).sum::<usize>()
            }
            _ => 0,
        }
    }
}

impl Bytes for &[u8] {
    type Error = Range<u64>;

    fn at(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Range<u64>> {
        self.get(range.start as usize..range.end as usize).map(Cow::from).ok_or(range)
    }
}

/// Collects parts of one file after another, in one buffer.
#[derive(Default)]
pub(super) struct Keeper {
    bytes: Vec<u8>,
    /// The parts to collect: sorted, and apart from each other.
    parts: Vec<Range<u64>>,
    asked: Vec<Range<u64>>,
    position: u64,
    size: u64,
    whole: bool,
    executable: bool,
}

impl Keeper {
    /// Starts a file. `asked` is present if an earlier pass did not keep enough of it.
    pub(super) fn begin(
        &mut self,
        name: &[u8],
        mode: u32,
        size: u64,
        asked: Option<&[Range<u64>]>,
    ) {
        // The loaders' own files, and glibc's loader itself, which holds its search path.
        let of_loader =
            [&b"ld-"[..], b"ld.so.", b"ld64.so."].iter().any(|start| name.starts_with(start));
        let likely = of_loader || name.ends_with(b"passwd") || name.ends_with(b"group");
        self.whole = size
            <= if asked.is_some() {
                TEXT_SIZE
            } else if likely {
                LIKELY_TEXT_SIZE
            } else {
                0
            };
        self.executable = asked.is_some() || mode & 0o111 != 0;
        self.asked = asked.unwrap_or_default().to_vec();
        (self.position, self.size) = (0, size);
        self.bytes.clear();
        self.parts.clear();
        self.parts.push(0..if self.whole { size } else { size.min(HEAD) });
    }

    pub(super) fn feed(&mut self, mut chunk: &[u8]) {
        if self.position < HEAD && !self.whole {
            let (head, rest) = chunk.split_at(chunk.len().min((HEAD - self.position) as usize));
            self.collect(head);
            if self.position == HEAD {
                self.plan();
            }
            chunk = rest;
        }
        self.collect(chunk);
    }

    fn collect(&mut self, chunk: &[u8]) {
        let (start, end) = (self.position, self.position + chunk.len() as u64);
        for part in self.parts.iter().filter(|part| part.start < end && start < part.end) {
            let shared =
                (part.start.max(start) - start) as usize..(part.end.min(end) - start) as usize;
            self.bytes.extend_from_slice(&chunk[shared]);
        }
        self.position = end;
    }

    fn plan(&mut self) {
        let mut more = program::likely_parts(&self.bytes, self.size);
        more.extend_from_slice(&self.asked);
        more.sort_by_key(|part| part.start);
        for part in more.into_iter().filter(|part| !part.is_empty() && part.start < self.size) {
            let end = part.end.min(self.size);
            match self.parts.last_mut().filter(|last| part.start <= last.end) {
                Some(last) => last.end = last.end.max(end),
                None => self.parts.push(part.start..end),
            }
        }
    }

    pub(super) fn end(&mut self) -> Kept {
        if self.whole {
            return Kept::Whole(self.bytes[..].into());
        } else if !self.executable && !self.bytes.starts_with(b"\x7fELF") {
            return Kept::Data;
        }
        match Program::read(self, self.size) {
            Ok(program) => Kept::Program(program.into()),
            Err(lacking) => {
                // The other strings lie near the first that is asked for.
                let around =
                    lacking.start.saturating_sub(4 << 20)..lacking.end.saturating_add(4 << 20);
                Kept::Lacking(self.asked.drain(..).chain([around]).collect())
            }
        }
    }
}

impl Bytes for Keeper {
    type Error = Range<u64>;

    fn at(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Range<u64>> {
        let mut before = 0;
        for part in &self.parts {
            if part.start <= range.start && range.end <= part.end {
                let start = (before + range.start - part.start) as usize;
                let bytes = self.bytes.get(start..start + (range.end - range.start) as usize);
                return bytes.map(Cow::from).ok_or(range);
            }
            before += part.end - part.start;
        }
        if range.is_empty() { Ok(Cow::default()) } else { Err(range) }
    }
}
