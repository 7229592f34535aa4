//! Guesses from the head of an ELF file which of its parts will be read.
//!
//! A stream cannot go back, and the string table comes before the dynamic segment that points to it.

use std::ops::Range;

use object::{
    Endianness, elf,
    read::elf::{FileHeader, SectionHeader},
};

use super::file::{DYNAMIC_SIZE, STRING_SIZE, Segments, TABLE_SIZE, extent, header, slice, table};

/// The parts that [`Program::read`](super::Program::read) is likely to ask for.
pub(crate) fn likely_parts(head: &[u8], size: u64) -> Vec<Range<u64>> {
    let parts = match head {
        [0x7f, b'E', b'L', b'F', 1, ..] => parts_of::<elf::FileHeader32<Endianness>>(head),
        [0x7f, b'E', b'L', b'F', 2, ..] => parts_of::<elf::FileHeader64<Endianness>>(head),
        _ => return Vec::new(),
    };
    // patchelf can move the program headers to the end.
    parts.unwrap_or_else(|| vec![0..size.min(4 << 20), size.saturating_sub(4 << 20)..size])
}

fn start_of(range: Range<u64>, most: u64) -> Range<u64> {
    range.start..range.end.min(range.start.saturating_add(most))
}

fn parts_of<H: FileHeader<Endian = Endianness>>(head: &[u8]) -> Option<Vec<Range<u64>>> {
    let (header, endian, table_range) = header::<H>(head)?;
    let segments = Segments::<H> { all: table(slice(head, &table_range)?), endian };

    let mut parts = Vec::new();
    for kind in [elf::PT_INTERP, elf::PT_GNU_PROPERTY] {
        parts.extend(segments.extents(kind).next().map(|range| start_of(range, STRING_SIZE)));
    }
    let Some(dynamic) = segments.extents(elf::PT_DYNAMIC).next() else { return Some(parts) };
    parts.push(start_of(dynamic, DYNAMIC_SIZE));

    // Go's linker puts the strings in mid-file, and the section table at the start.
    let sections = extent(
        header.e_shoff(endian),
        u64::from(header.e_shnum(endian)) * size_of::<H::SectionHeader>() as u64,
    );
    let sections: &[H::SectionHeader] = table(slice(head, &sections).unwrap_or_default());
    let loaded_strings = sections.iter().find(|section| {
        section.sh_type(endian) == elf::SHT_STRTAB && section.sh_addr(endian).into() != 0
    });
    if let Some(strings) = loaded_strings {
        // The version and symbol tables lie beside them.
        let strings = extent(strings.sh_offset(endian), strings.sh_size(endian));
        let strings = start_of(strings, TABLE_SIZE);
        parts.push(strings.start.saturating_sub(1 << 20)..strings.end.saturating_add(1 << 20));
    } else {
        // Linkers put them in the first segment, and patchelf in one that it appends.
        let mut loads = segments.extents(elf::PT_LOAD);
        parts.extend(loads.next().map(|range| start_of(range, TABLE_SIZE)));
        parts.extend(loads.rev().take(2).map(|range| start_of(range, 2 << 20)));
    }
    Some(parts)
}
