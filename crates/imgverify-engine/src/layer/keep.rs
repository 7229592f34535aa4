//! Keeps what the start check may need from a file, as its bytes stream past.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::Arc,
};

use super::program::{self, Bytes, Program, busybox::Applets};
use crate::{Digest, fs::path};
use bstr::ByteSlice;

/// The largest text that the start check reads. containerd caps passwd and group at the same size.
pub const TEXT_SIZE: u64 = 10 << 20;
/// The largest text that is kept before anyone has asked for it.
const LIKELY_TEXT_SIZE: u64 = 1 << 20;
const HEAD: u64 = 4096;
/// How many bytes of script heads, ELF needs and small texts are kept for one layer.
const BUDGET: usize = 16 << 20;
/// How many bytes of shell scripts are kept for one layer, and how many of symbols.
const SCRIPTS_BUDGET: usize = 2 << 20;
const SYMBOLS_BUDGET: usize = 4 << 20;
/// The largest shell script that is kept before anyone has asked for it.
const LIKELY_SCRIPT_SIZE: u64 = 64 << 10;
/// The largest busybox whose applets are looked for.
const BUSYBOX_SIZE: u64 = 4 << 20;

/// A file of which another pass is to keep more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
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

/// The slot of a file of which nothing is known.
pub(super) const NO_SLOT: u32 = u32::MAX;

/// What is kept of one layer's files, within the budget. Equal files share a slot.
#[derive(Default)]
pub(super) struct KeptFiles {
    /// By slot.
    pub(super) files: Vec<Kept>,
    slots: HashMap<Kept, u32>,
    bytes: usize,
    script_bytes: usize,
    symbol_bytes: usize,
}

impl KeptFiles {
    /// Gives the slot of `kept`. What was `requested` is kept whatever the budget says.
    pub(super) fn add(&mut self, mut kept: Kept, requested: bool) -> u32 {
        if let Some(slot) = self.slots.get(&kept) {
            return *slot;
        }
        if !requested && kept != Kept::Data {
            kept = self.within_budgets(kept);
            if let Some(slot) = self.slots.get(&kept) {
                return *slot;
            }
            if !matches!(kept, Kept::Script(_)) && !spend(&mut self.bytes, kept.weight(), BUDGET) {
                return NO_SLOT;
            }
        }
        let slot = self.files.len() as u32;
        self.files.push(kept.clone());
        self.slots.insert(kept, slot);
        slot
    }

    /// Roughly the memory that it takes.
    pub(super) fn weight(&self) -> usize {
        self.bytes + self.script_bytes + self.symbol_bytes
    }

    /// Drops a script's text or a program's symbols if their budget is used up.
    fn within_budgets(&mut self, kept: Kept) -> Kept {
        match &kept {
            Kept::Script(text) if !spend(&mut self.script_bytes, kept.weight(), SCRIPTS_BUDGET) => {
                Program::of(text).map_or(Kept::Data, |program| Kept::Program(program.into()))
            }
            Kept::Program(program) => {
                let symbols = program.elf.as_ref().and_then(|elf| elf.symbols.as_ref());
                let weight = symbols.map_or(0, |symbols| symbols.weight());
                if spend(&mut self.symbol_bytes, weight, SYMBOLS_BUDGET) {
                    return kept;
                }
                let mut program = Program::clone(program);
                if let Some(elf) = &mut program.elf {
                    elf.symbols = None;
                }
                Kept::Program(program.into())
            }
            _ => kept,
        }
    }
}

/// Adds `amount` to `spent` if `budget` allows, and says whether it did.
fn spend(spent: &mut usize, amount: usize, budget: usize) -> bool {
    let fits = *spent + amount <= budget;
    if fits {
        *spent += amount;
    }
    fits
}

/// What is known of a regular file's bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kept {
    /// Neither executable nor ELF.
    Data,
    Program(Arc<Program>),
    Busybox(Arc<Program>, Option<Applets>),
    Whole(Arc<[u8]>),
    /// The whole of what looks like a shell script.
    Script(Arc<[u8]>),
    /// Not enough; another pass must keep these ranges too.
    Lacking(Vec<Range<u64>>),
}

impl Kept {
    /// Roughly the memory that it takes, without a program's symbols.
    fn weight(&self) -> usize {
        128 + match self {
            Self::Whole(bytes) | Self::Script(bytes) => bytes.len(),
            Self::Program(program) => weight_of(program),
            Self::Busybox(program, applets) => {
                weight_of(program) + applets.as_ref().map_or(0, Applets::weight)
            }
            Self::Data | Self::Lacking(_) => 0,
        }
    }
}

fn weight_of(program: &Program) -> usize {
    let mut texts = vec![&program.head];
    if let Some(elf) = &program.elf {
        texts.extend(
            [&elf.interpreter, &elf.soname, &elf.rpath, &elf.runpath].into_iter().flatten(),
        );
        texts.extend(&elf.needed);
        texts.extend(elf.versions_needed.iter().flat_map(|(library, version)| [library, version]));
        texts.extend(&elf.versions_defined);
    }
    256 + texts.iter().map(|text| text.len() + 32).sum::<usize>()
}

/// What a file is taken for, and so how much of it is kept.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Guess {
    /// Its head decides.
    #[default]
    Other,
    /// A script by its head only if it has a shell's `#!` line.
    MaybeScript,
    Script,
    Text,
    Busybox,
}

impl Guess {
    fn from_path(path: &[u8], size: u64) -> Self {
        let (folder, name) = path::split(path);
        let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with_str(start));
        let ends = |ends: &[&str]| ends.iter().any(|end| name.ends_with_str(end));
        // The loaders' own files, and glibc's loader itself, which holds its search path.
        let of_loader = starts(&["ld-", "ld.so.", "ld64.so."]);
        // Its own bytes tell which options this build has.
        let is_dash = name == b"dash" || name == b"sh";
        if (of_loader || is_dash || ends(&["passwd", "group"])) && size <= LIKELY_TEXT_SIZE {
            return Self::Text;
        }
        // Where the applets are hard links, the first of them holds the bytes.
        if (starts(&["busybox"]) || name == b"[") && size <= BUSYBOX_SIZE {
            return Self::Busybox;
        }
        let never_run = ["/var/lib/dpkg", "/usr/share/doc", "/usr/share/bash-completion"];
        if size > LIKELY_SCRIPT_SIZE
            || never_run.iter().any(|top| path::within(folder, top.as_bytes()))
        {
            return Self::Other;
        }
        let sourced = ends(&[".sh", ".bash", ".envsh", ".env", "envvars", "os-release"])
            || [&b"/etc/default"[..], b"/etc/sysconfig"].contains(&folder);
        if sourced { Self::Script } else { Self::MaybeScript }
    }
}

/// Whether `head` starts with a `#!` line that names a shell.
fn names_a_shell(head: &[u8]) -> bool {
    let Some(line) = head.strip_prefix(b"#!").and_then(|rest| rest.lines().next()) else {
        return false;
    };
    let is_shell = |word: &[u8]| matches!(path::split(word).1, b"sh" | b"bash" | b"dash" | b"ash");
    line.fields_with(char::is_whitespace).any(is_shell)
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
    guess: Guess,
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
        self.guess = match Guess::from_path(path, size) {
            Guess::Busybox => Guess::Busybox,
            _ if asked.is_some() && size <= TEXT_SIZE => Guess::Text,
            guess => guess,
        };
        self.executable = asked.is_some() || mode & 0o111 != 0;
        self.asked = asked.unwrap_or_default().to_vec();
        (self.position, self.size) = (0, size);
        self.bytes.clear();
        self.parts.clear();
        self.parts.push(0..size.min(HEAD));
    }

    pub(super) fn feed(&mut self, mut chunk: &[u8]) {
        if self.position < HEAD {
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

    /// Corrects the guess, now that the head is there.
    fn examine_head(&mut self) {
        if self.guess == Guess::MaybeScript && names_a_shell(&self.bytes) {
            self.guess = Guess::Script;
        } else if self.guess == Guess::Script && self.bytes.starts_with(b"\x7fELF") {
            self.guess = Guess::Other;
        }
    }

    fn plan(&mut self) {
        self.examine_head();
        if matches!(self.guess, Guess::Script | Guess::Text | Guess::Busybox) {
            self.parts.clear();
            self.parts.push(0..self.size);
            return;
        }
        let mut more = program::likely_parts(&self.bytes, self.size);
        more.extend_from_slice(&self.asked);
        more.sort_by_key(|part| part.start);
        for part in more.into_iter().filter(|part| !part.is_empty() && part.start < self.size) {
            let end = part.end.min(self.size);
            match self.parts.last_mut() {
                Some(last) if part.start <= last.end => last.end = last.end.max(end),
                _ => self.parts.push(part.start..end),
            }
        }
    }

    pub(super) fn end(&mut self) -> Kept {
        self.examine_head();
        match self.guess {
            Guess::Text => return Kept::Whole(self.bytes[..].into()),
            Guess::Script => return Kept::Script(self.bytes[..].into()),
            _ if !self.executable && !self.bytes.starts_with(b"\x7fELF") => return Kept::Data,
            _ => {}
        }
        match Program::read(self, self.size) {
            Ok(program) if self.guess == Guess::Busybox && program.elf.is_some() => {
                Kept::Busybox(program.into(), Applets::find(&self.bytes))
            }
            Ok(_) if self.guess == Guess::Busybox => Kept::Whole(self.bytes[..].into()),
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
