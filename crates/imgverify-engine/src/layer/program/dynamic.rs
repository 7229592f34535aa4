//! The dynamic segment of an ELF file, and the strings and versions that it points to.

use std::{borrow::Cow, cell::Cell, ops::Range};

use object::{
    Endianness, elf, pod,
    read::elf::{Dyn, FileHeader},
};

use super::file::{Bytes, Segments, TABLE_SIZE, extent, string_in, table};

/// The most names, and the most version records, that are read from one file.
const RECORD_COUNT: usize = 4096;

/// A library's name, and the symbol version that it must define.
type VersionNeed = (Vec<u8>, Vec<u8>);

pub(super) struct Dynamic<'a, H: FileHeader, B> {
    file: &'a B,
    size: u64,
    segments: Segments<'a, H>,
    tags: &'a [H::Dyn],
    pub(super) endian: Endianness,
    /// Where the string table lies in the file.
    pub(super) strings: Range<u64>,
    records_left: Cell<usize>,
}

impl<'a, H: FileHeader<Endian = Endianness>, B: Bytes> Dynamic<'a, H, B> {
    /// `None` if there is no string table.
    pub(super) fn new(
        file: &'a B,
        size: u64,
        segments: Segments<'a, H>,
        tags: &'a [H::Dyn],
    ) -> Option<Self> {
        let endian = segments.endian;
        let count = tags.iter().take_while(|entry| entry.tag(endian) != elf::DT_NULL).count();
        let mut dynamic = Self {
            file,
            size,
            segments,
            tags: &tags[..count],
            endian,
            strings: 0..0,
            records_left: Cell::new(RECORD_COUNT),
        };
        let strings = extent(
            dynamic.offset(elf::DT_STRTAB)?,
            dynamic.value(elf::DT_STRSZ).unwrap_or(u64::MAX),
        );
        dynamic.strings = strings.start..strings.end.min(size);
        Some(dynamic)
    }

    fn values(&self, tag: elf::DynamicTag) -> impl Iterator<Item = u64> {
        let tagged = self.tags.iter().filter(move |entry| entry.tag(self.endian) == tag);
        tagged.map(|entry| entry.val(self.endian))
    }

    pub(super) fn value(&self, tag: elf::DynamicTag) -> Option<u64> {
        self.values(tag).next()
    }

    pub(super) fn has_flag(&self, tag: elf::DynamicTag, flag: u64) -> bool {
        self.values(tag).any(|flags| flags & flag != 0)
    }

    /// The file offset of the table that `tag` points to.
    pub(super) fn offset(&self, tag: elf::DynamicTag) -> Option<u64> {
        self.segments.offset_of(self.value(tag)?)
    }

    /// `size` bytes from `offset`, if they lie in the file, are not too many, and are at hand.
    pub(super) fn bytes(&self, offset: u64, size: u64) -> Option<Cow<'a, [u8]>> {
        let range = extent(offset, size);
        if range.end > self.size || size > TABLE_SIZE {
            return None;
        }
        self.file.at(range).ok()
    }

    fn text(&self, at: u64) -> Result<Vec<u8>, B::Error> {
        string_in(self.file, self.size, self.strings.start.saturating_add(at)..self.strings.end)
    }

    /// The strings that the entries with `tag` name.
    pub(super) fn texts(&self, tag: elf::DynamicTag) -> Result<Vec<Vec<u8>>, B::Error> {
        self.values(tag).take(RECORD_COUNT).map(|at| self.text(at)).collect()
    }

    pub(super) fn versions_needed(&self) -> Result<Vec<VersionNeed>, B::Error> {
        let endian = self.endian;
        let mut needed = Vec::new();
        let start = self.offset(elf::DT_VERNEED);
        for (at, need) in self.chain(start, |need: &elf::Verneed<_>| need.vn_next.get(endian))? {
            let first = at + u64::from(need.vn_aux.get(endian));
            let versions =
                self.chain(Some(first), |aux: &elf::Vernaux<_>| aux.vna_next.get(endian))?;
            for (_, version) in versions {
                if version.vna_flags.get(endian).0 & elf::VER_FLG_WEAK.0 == 0 {
                    let library = self.text(need.vn_file.get(endian).into())?;
                    needed.push((library, self.text(version.vna_name.get(endian).into())?));
                }
            }
        }
        Ok(needed)
    }

    pub(super) fn versions_defined(&self) -> Result<Vec<Vec<u8>>, B::Error> {
        let endian = self.endian;
        let mut defined = Vec::new();
        let start = self.offset(elf::DT_VERDEF);
        for (at, definition) in self.chain(start, |def: &elf::Verdef<_>| def.vd_next.get(endian))? {
            // The first name is the version's own, and the others are its parents'.
            let first = at + u64::from(definition.vd_aux.get(endian));
            for (_, version) in self.chain(Some(first), |_: &elf::Verdaux<Endianness>| 0)? {
                defined.push(self.text(version.vda_name.get(endian).into())?);
            }
        }
        Ok(defined)
    }

    /// The records of a linked list with their offsets. Each gives the distance to the `next`.
    fn chain<T: pod::Pod>(
        &self,
        start: Option<u64>,
        next: impl Fn(&T) -> u32,
    ) -> Result<Vec<(u64, T)>, B::Error> {
        let mut records = Vec::new();
        let Some(mut at) = start else { return Ok(records) };
        while self.records_left.get() > 0 {
            let range = extent(at, size_of::<T>() as u64);
            if range.end > self.size {
                break;
            }
            let Some(&record) = table::<T>(&self.file.at(range)?).first() else { break };
            self.records_left.update(|left| left - 1);
            records.push((at, record));
            match next(&record) {
                0 => break,
                distance => at += u64::from(distance),
            }
        }
        Ok(records)
    }
}
