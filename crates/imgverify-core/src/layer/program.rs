//! What the kernel and the loader read from a program: its first bytes, and its ELF needs.

use std::{borrow::Cow, ops::Range};

use bstr::ByteSlice;
use object::{
    Endianness, elf, pod,
    read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader},
};

/// The kernel reads this much of a script.
const SCRIPT_HEAD: u64 = 256;
/// Enough for the magic of qemu's binfmt_misc handlers.
const OTHER_HEAD: usize = 20;
/// Bounds on what a hostile file can make the parser ask for.
const DYNAMIC_SIZE: u64 = 1 << 20;
const STRING_SIZE: u64 = 8192;
const RECORD_COUNT: usize = 4096;

/// Random access to some of a file.
pub(crate) trait Bytes {
    type Error;

    /// The bytes in `range`, which lies within the file.
    fn at(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Self::Error>;
}

/// A file, seen as something to execute or load.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    /// A script's first line, or any other file's first bytes.
    pub(crate) head: Vec<u8>,
    /// Present if the file has a whole ELF header and program header table.
    pub(crate) elf: Option<Elf>,
}

/// The CPU that an ELF file is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub(crate) machine: u16,
    pub(crate) is_64: bool,
    pub(crate) big_endian: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Elf {
    pub(crate) target: Target,
    /// An executable or a shared object, not an object file or a core dump.
    pub(crate) loadable: bool,
    /// A segment reaches past the end of the file.
    pub(crate) cut: bool,
    pub(crate) interpreter: Option<Vec<u8>>,
    pub(crate) needed: Vec<Vec<u8>>,
    pub(crate) soname: Option<Vec<u8>>,
    pub(crate) rpath: Option<Vec<u8>>,
    pub(crate) runpath: Option<Vec<u8>>,
    pub(crate) no_default_paths: bool,
    /// The symbol versions that it requires, each with the library that must define it.
    pub(crate) versions_needed: Vec<(Vec<u8>, Vec<u8>)>,
    pub(crate) versions_defined: Vec<Vec<u8>>,
}

impl Program {
    /// Reads a file of `size` bytes.
    pub(crate) fn read<B: Bytes>(file: &B, size: u64) -> Result<Self, B::Error> {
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
        let kept = match head.starts_with(b"#!") {
            true => head.find_byte(b'\n').map_or(head.len(), |end| end + 1),
            false => head.len().min(OTHER_HEAD),
        };
        Ok(Self { head: head[..kept].to_vec(), elf })
    }
}

fn extent(offset: impl Into<u64>, size: impl Into<u64>) -> Range<u64> {
    let offset = offset.into();
    offset..offset.saturating_add(size.into())
}

fn segment_extent<P: ProgramHeader>(segment: &P, endian: P::Endian) -> Range<u64> {
    extent(segment.p_offset(endian), segment.p_filesz(endian))
}

fn table<T: pod::Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(items, _)| items)
}

/// The header, its byte order, and where the program headers are.
fn header<H: FileHeader<Endian = Endianness>>(head: &[u8]) -> Option<(&H, Endianness, Range<u64>)> {
    let header = H::parse(head).ok()?;
    let endian = header.endian().ok()?;
    let size = u64::from(header.e_phnum(endian)) * size_of::<H::ProgramHeader>() as u64;
    Some((header, endian, extent(header.e_phoff(endian), size)))
}

fn read_elf<H: FileHeader<Endian = Endianness>, B: Bytes>(
    file: &B,
    size: u64,
    head: &[u8],
) -> Result<Option<Elf>, B::Error> {
    let Some((header, endian, segments)) =
        header::<H>(head).filter(|(.., table)| table.end <= size)
    else {
        return Ok(None);
    };
    let segments = file.at(segments)?;
    let segments: &[H::ProgramHeader] = table(&segments);
    let of_type = |wanted| segments.iter().filter(move |segment| segment.p_type(endian) == wanted);
    let first = |wanted| {
        of_type(wanted)
            .map(|segment| segment_extent(segment, endian))
            .find(|range| !range.is_empty() && range.end <= size)
    };
    let string = |range: Range<u64>| {
        let end = range.end.min(size).min(range.start.saturating_add(STRING_SIZE));
        let bytes = file.at(range.start.min(end)..end)?;
        Ok(bytes[..bytes.find_byte(0).unwrap_or(bytes.len())].to_vec())
    };
    let mut found = Elf {
        target: Target {
            machine: header.e_machine(endian).0,
            is_64: header.is_class_64(),
            big_endian: header.is_big_endian(),
        },
        loadable: [elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type(endian))
            && !segments.is_empty(),
        cut: of_type(elf::PT_LOAD)
            .map(|load| segment_extent(load, endian))
            .any(|range| !range.is_empty() && range.end > size),
        interpreter: first(elf::PT_INTERP).map(string).transpose()?,
        ..Elf::default()
    };
    let Some(dynamic) = first(elf::PT_DYNAMIC).filter(|_| !found.cut) else {
        return Ok(Some(found));
    };

    let dynamic = file.at(dynamic.start..dynamic.end.min(dynamic.start + DYNAMIC_SIZE))?;
    let tags =
        table::<H::Dyn>(&dynamic).iter().take_while(|entry| entry.tag(endian) != elf::DT_NULL);
    let values = |tag| {
        tags.clone()
            .filter(move |entry| entry.tag(endian) == tag)
            .map(move |entry| entry.val(endian))
    };
    let offset_of = |address: u64| {
        of_type(elf::PT_LOAD).find_map(|load| {
            let range = segment_extent(load, endian);
            let offset =
                address.checked_sub(load.p_vaddr(endian).into())?.checked_add(range.start)?;
            range.contains(&offset).then_some(offset)
        })
    };
    let Some(strings) = values(elf::DT_STRTAB).next().and_then(offset_of) else {
        return Ok(Some(found));
    };
    let strings = extent(strings, values(elf::DT_STRSZ).next().unwrap_or(u64::MAX));
    let text = |at: u64| string(strings.start.saturating_add(at)..strings.end);
    let texts = |tag| values(tag).map(text);
    found.needed = texts(elf::DT_NEEDED).take(RECORD_COUNT).collect::<Result<_, _>>()?;
    found.soname = texts(elf::DT_SONAME).next().transpose()?;
    found.rpath = texts(elf::DT_RPATH).next().transpose()?;
    found.runpath = texts(elf::DT_RUNPATH).next().transpose()?;
    found.no_default_paths = values(elf::DT_FLAGS_1).any(|flags| flags & elf::DF_1_NODEFLIB.0 != 0);

    let mut records = Records { file, size, left: RECORD_COUNT };
    let start = |tag| values(tag).next().and_then(offset_of);
    for (at, need) in
        records.chain(start(elf::DT_VERNEED), |need: &elf::Verneed<_>| need.vn_next.get(endian))?
    {
        let first = at + u64::from(need.vn_aux.get(endian));
        for (_, version) in
            records.chain(Some(first), |aux: &elf::Vernaux<_>| aux.vna_next.get(endian))?
        {
            if version.vna_flags.get(endian).0 & elf::VER_FLG_WEAK.0 == 0 {
                let names = (
                    text(need.vn_file.get(endian).into())?,
                    text(version.vna_name.get(endian).into())?,
                );
                found.versions_needed.push(names);
            }
        }
    }
    for (at, definition) in
        records.chain(start(elf::DT_VERDEF), |def: &elf::Verdef<_>| def.vd_next.get(endian))?
    {
        let first = at + u64::from(definition.vd_aux.get(endian));
        for (_, version) in records.chain(Some(first), |_: &elf::Verdaux<Endianness>| 0)? {
            found.versions_defined.push(text(version.vda_name.get(endian).into())?);
        }
    }
    Ok(Some(found))
}

/// Reads the linked lists of the symbol version tables.
struct Records<'a, B> {
    file: &'a B,
    size: u64,
    left: usize,
}

impl<B: Bytes> Records<'_, B> {
    /// The records from offset `at`, each of which gives the distance to the `next`.
    fn chain<T: pod::Pod>(
        &mut self,
        mut at: Option<u64>,
        next: impl Fn(&T) -> u32,
    ) -> Result<Vec<(u64, T)>, B::Error> {
        let mut records = Vec::new();
        while let Some(range) = at
            .map(|at| extent(at, size_of::<T>() as u64))
            .filter(|range| range.end <= self.size && self.left > 0)
        {
            let Some(&record) = table::<T>(&self.file.at(range.clone())?).first() else { break };
            at = Some(range.start + u64::from(next(&record))).filter(|at| *at > range.start);
            records.push((range.start, record));
            self.left -= 1;
        }
        Ok(records)
    }
}

/// The parts of an ELF file that [`Program::read`] is likely to ask for, judged from its `head`.
///
/// A stream cannot go back, and the string table comes before the dynamic segment that points to it.
pub(super) fn likely_parts(head: &[u8], size: u64) -> Vec<Range<u64>> {
    let parts = match head {
        [0x7f, b'E', b'L', b'F', 1, ..] => parts_of::<elf::FileHeader32<Endianness>>(head),
        [0x7f, b'E', b'L', b'F', 2, ..] => parts_of::<elf::FileHeader64<Endianness>>(head),
        _ => return Vec::new(),
    };
    // patchelf can move the program headers to the end.
    parts.unwrap_or_else(|| vec![0..size.min(4 << 20), size.saturating_sub(4 << 20)..size])
}

fn parts_of<H: FileHeader<Endian = Endianness>>(head: &[u8]) -> Option<Vec<Range<u64>>> {
    let slice = |range: Range<u64>| {
        head.get(usize::try_from(range.start).ok()?..usize::try_from(range.end).ok()?)
    };
    let (header, endian, segments) = header::<H>(head)?;
    let segments: &[H::ProgramHeader] = table(slice(segments)?);
    let of_type = |wanted| {
        segments
            .iter()
            .filter(move |segment| segment.p_type(endian) == wanted)
            .map(|segment| segment_extent(segment, endian))
    };
    let start_of =
        |range: Range<u64>, most: u64| range.start..range.end.min(range.start.saturating_add(most));

    let mut parts: Vec<_> =
        of_type(elf::PT_INTERP).take(1).map(|range| start_of(range, STRING_SIZE)).collect();
    let Some(dynamic) = of_type(elf::PT_DYNAMIC).next() else { return Some(parts) };
    parts.push(start_of(dynamic, DYNAMIC_SIZE));
    // Go's linker puts the strings in mid-file, and the section table at the start.
    let sections = extent(
        header.e_shoff(endian),
        u64::from(header.e_shnum(endian)) * size_of::<H::SectionHeader>() as u64,
    );
    let sections: &[H::SectionHeader] = table(slice(sections).unwrap_or_default());
    let loaded_strings = |section: &&H::SectionHeader| {
        section.sh_type(endian) == elf::SHT_STRTAB && section.sh_addr(endian).into() != 0
    };
    match sections.iter().find(loaded_strings) {
        Some(strings) => {
            // The version tables lie beside them.
            let strings =
                start_of(extent(strings.sh_offset(endian), strings.sh_size(endian)), 12 << 20);
            parts.push(strings.start.saturating_sub(1 << 20)..strings.end.saturating_add(1 << 20));
        }
        None => {
            // Linkers put them in the first segment, and patchelf in one that it appends.
            let mut loads = of_type(elf::PT_LOAD);
            parts.extend(loads.next().map(|range| start_of(range, 12 << 20)));
            parts.extend(loads.rev().take(2).map(|range| start_of(range, 2 << 20)));
        }
    }
    Some(parts)
}
