//! What the kernel and the loader read from a program: its first bytes, and its ELF needs.

pub mod busybox;
mod dynamic;
mod file;
mod parts;
mod symbols;

use std::sync::Arc;

use bstr::ByteSlice;
use object::{
    Endianness, elf,
    read::elf::{FileHeader, ProgramHeader},
};

pub(crate) use self::file::Bytes;
pub(super) use self::parts::likely_parts;
pub use self::symbols::Symbols;
use self::{
    dynamic::Dynamic,
    file::{DYNAMIC_SIZE, Segments, header, string_in, table},
};

/// The kernel reads this much of a script.
const SCRIPT_HEAD: u64 = 256;
/// Enough for the magic of qemu's binfmt_misc handlers.
const OTHER_HEAD: usize = 20;
/// The largest note segment that is searched for the CPU level.
const NOTES_SIZE: u64 = 1024;
/// `GNU_PROPERTY_X86_ISA_1_NEEDED`.
const X86_LEVELS_NEEDED: u32 = 0xc000_8002;

/// A file, seen as something to execute or load.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    /// A script's first line, or any other file's first bytes.
    pub head: Vec<u8>,
    /// Present if the file has a whole ELF header and program header table.
    pub elf: Option<Box<Elf>>,
}

/// The CPU that an ELF file is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Target {
    pub machine: u16,
    pub is_64: bool,
    pub(crate) big_endian: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Elf {
    pub target: Target,
    /// The size of the file.
    pub size: u64,
    /// An executable or a shared object, not an object file or a core dump.
    pub loadable: bool,
    /// A segment reaches past the end of the file.
    pub cut: bool,
    /// The smallest alignment that a loaded segment states.
    pub alignment: u64,
    /// The largest page size with which every segment can be mapped from its offset.
    pub largest_page: u64,
    /// The x86-64 levels that it is marked to need: bit 0 for the baseline, bit 1 for v2, and so on.
    pub x86_levels: u32,
    pub interpreter: Option<Vec<u8>>,
    pub needed: Vec<Vec<u8>>,
    pub soname: Option<Vec<u8>>,
    pub rpath: Option<Vec<u8>>,
    pub runpath: Option<Vec<u8>>,
    pub no_default_paths: bool,
    /// The symbol versions that it requires, each with the library that must define it.
    pub versions_needed: Vec<(Vec<u8>, Vec<u8>)>,
    pub versions_defined: Vec<Vec<u8>>,
    /// Absent if its tables could not be read, or were not kept.
    pub symbols: Option<Arc<Symbols>>,
}

impl Program {
    /// Reads a file of `size` bytes.
    pub fn read<B: Bytes>(file: &B, size: u64) -> Result<Self, B::Error> {
        let head = file.at(0..size.min(SCRIPT_HEAD))?;
        let elf = match *head {
            [0x7f, b'E', b'L', b'F', 1, ..] => {
                read_elf::<elf::FileHeader32<Endianness>, B>(file, size, &head)?
            }
            [0x7f, b'E', b'L', b'F', 2, ..] => {
                read_elf::<elf::FileHeader64<Endianness>, B>(file, size, &head)?
            }
            _ => None,
        };
        let kept = if head.starts_with(b"#!") {
            head.find_byte(b'\n').map_or(head.len(), |end| end + 1)
        } else {
            head.len().min(OTHER_HEAD)
        };
        Ok(Self { head: head[..kept].to_vec(), elf: elf.map(Box::new) })
    }

    /// Reads a file that is in memory.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        Self::read(&bytes, bytes.len() as u64).ok()
    }
}

fn read_elf<H: FileHeader<Endian = Endianness>, B: Bytes>(
    file: &B,
    size: u64,
    head: &[u8],
) -> Result<Option<Elf>, B::Error> {
    let Some((header, endian, table_range)) = header::<H>(head) else { return Ok(None) };
    if table_range.end > size {
        return Ok(None);
    }
    let bytes = file.at(table_range)?;
    let segments = Segments::<H> { all: table(&bytes), endian };
    let first = |kind| segments.extents(kind).find(|range| !range.is_empty() && range.end <= size);

    let machine = header.e_machine(endian);
    let is_program = [elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type(endian));
    let mut found = Elf {
        target: Target {
            machine: machine.0,
            is_64: header.is_class_64(),
            big_endian: header.is_big_endian(),
        },
        size,
        loadable: is_program && !segments.all.is_empty(),
        cut: segments.extents(elf::PT_LOAD).any(|range| !range.is_empty() && range.end > size),
        alignment: u64::MAX,
        largest_page: u64::MAX,
        ..Elf::default()
    };
    for load in segments.of_type(elf::PT_LOAD) {
        if load.p_filesz(endian).into() == 0 {
            continue;
        }
        let distance = load.p_vaddr(endian).into().wrapping_sub(load.p_offset(endian).into());
        found.largest_page = found.largest_page.min(1 << distance.trailing_zeros().min(63));
        found.alignment = found.alignment.min(load.p_align(endian).into());
    }
    if let Some(range) = first(elf::PT_INTERP) {
        found.interpreter = Some(string_in(file, size, range)?);
    }
    if machine == elf::EM_X86_64
        && let Some(notes) = first(elf::PT_GNU_PROPERTY)
        && notes.end - notes.start <= NOTES_SIZE
        && let Ok(notes) = file.at(notes)
    {
        found.x86_levels = x86_levels(&notes).unwrap_or(0);
    }
    let Some(range) = first(elf::PT_DYNAMIC) else { return Ok(Some(found)) };
    if found.cut {
        return Ok(Some(found));
    }

    let tags = file.at(range.start..range.end.min(range.start.saturating_add(DYNAMIC_SIZE)))?;
    let Some(dynamic) = Dynamic::new(file, size, segments, table(&tags)) else {
        return Ok(Some(found));
    };
    found.needed = dynamic.texts(elf::DT_NEEDED)?;
    found.soname = dynamic.texts(elf::DT_SONAME)?.into_iter().next();
    found.rpath = dynamic.texts(elf::DT_RPATH)?.into_iter().next();
    found.runpath = dynamic.texts(elf::DT_RUNPATH)?.into_iter().next();
    found.no_default_paths = dynamic.has_flag(elf::DT_FLAGS_1, elf::DF_1_NODEFLIB.0);
    found.versions_needed = dynamic.versions_needed()?;
    found.versions_defined = dynamic.versions_defined()?;
    // MIPS binds through its GOT, with no relocations.
    if machine != elf::EM_MIPS {
        found.symbols = Symbols::read(&dynamic, machine).map(Arc::new);
    }
    Ok(Some(found))
}

/// The needed levels in a 64-bit, little-endian GNU property note.
fn x86_levels(note: &[u8]) -> Option<u32> {
    let word = |at: usize| Some(u32::from_le_bytes(*note.get(at..)?.first_chunk()?));
    if note.get(12..16)? != b"GNU\0" {
        return None;
    }
    let mut at = 16;
    loop {
        if word(at)? == X86_LEVELS_NEEDED {
            return word(at + 8);
        }
        let size = (word(at + 4)? as usize).min(note.len());
        at += 8 + size.next_multiple_of(8);
    }
}
