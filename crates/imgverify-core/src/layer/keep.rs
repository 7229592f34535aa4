//! Keeps what the start check may need from a file, as its bytes stream past.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::Arc,
};

use super::program::{self, Bytes, Program};
use crate::{Digest, path};

/// The largest text that the start check reads. containerd caps passwd and group at the same size.
pub(crate) const TEXT_SIZE: u64 = 10 << 20;
/// The largest text that is kept before anyone has asked for it.
const LIKELY_TEXT_SIZE: u64 = 1 << 20;
const HEAD: u64 = 4096;
/// How many bytes of script heads, ELF needs and small texts are kept for one layer.
const BUDGET: usize = 16 << 20;

/// A file of which another pass is to keep more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    /// The diff ID.
    pub(crate) layer: Digest,
    pub(crate) entry: u32,
    /// What to keep besides the usual parts, if the file is too large to keep whole.
    pub(crate) ranges: Vec<Range<u64>>,
}

/// What a pass is to keep of one layer besides the usual: byte ranges, by entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Requests(BTreeMap<u32, Vec<Range<u64>>>);

impl Requests {
    pub(super) fn of(&self, entry: u32) -> Option<&[Range<u64>]> {
        self.0.get(&entry).map(Vec::as_slice)
    }

    /// Says whether that was new.
    pub(super) fn add(&mut self, entry: u32, ranges: &[Range<u64>]) -> bool {
        let mut new = !self.0.contains_key(&entry);
        let known = self.0.entry(entry).or_default();
        for range in ranges {
            if !known.contains(range) {
                known.push(range.clone());
                new = true;
            }
        }
        new
    }

    /// Says whether any of `other` was new.
    pub(super) fn merge(&mut self, other: &Requests) -> bool {
        let mut new = false;
        for (entry, ranges) in &other.0 {
            new |= self.add(*entry, ranges);
        }
        new
    }
}

/// What was kept of one layer's files. Equal files share a slot.
#[derive(Debug, Default)]
pub(super) struct KeptFiles(Vec<Kept>);

impl KeptFiles {
    /// The slot of a file of which nothing is known.
    pub(super) const NOTHING: u32 = u32::MAX;

    pub(super) fn get(&self, slot: u32) -> &Kept {
        static NOTHING: Kept = Kept::Lacking(Vec::new());
        self.0.get(slot as usize).unwrap_or(&NOTHING)
    }
}

/// Builds [`KeptFiles`] within the budget.
#[derive(Default)]
pub(super) struct KeptFilesBuilder {
    files: KeptFiles,
    slots: HashMap<Kept, u32>,
    bytes: usize,
}

impl KeptFilesBuilder {
    /// Gives the slot of `kept`. What was `requested` is kept whatever the budget says.
    pub(super) fn add(&mut self, kept: Kept, requested: bool) -> u32 {
        if let Some(slot) = self.slots.get(&kept) {
            return *slot;
        }
        if !requested && kept != Kept::Data {
            if self.bytes + kept.weight() > BUDGET {
                return KeptFiles::NOTHING;
            }
            self.bytes += kept.weight();
        }
        let slot = self.files.0.len() as u32;
        self.files.0.push(kept.clone());
        self.slots.insert(kept, slot);
        slot
    }

    pub(super) fn finish(self) -> KeptFiles {
        self.files
    }
}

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
    fn weight(&self) -> usize {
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
        path: &[u8],
        mode: u32,
        size: u64,
        asked: Option<&[Range<u64>]>,
    ) {
        let name = path::split(path).1;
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
