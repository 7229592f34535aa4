//! Bounded access to the parts of an ELF file.

use std::{borrow::Cow, fs::File, io, ops::Range, os::unix::fs::FileExt};

use bstr::ByteSlice;
use object::{
    Endianness, elf, pod,
    read::elf::{FileHeader, ProgramHeader},
};

/// Bounds on what a hostile file can make the parser ask for.
pub(super) const DYNAMIC_SIZE: u64 = 1 << 20;
pub(super) const STRING_SIZE: u64 = 8192;
pub(super) const TABLE_SIZE: u64 = 12 << 20;

/// Random access to some of a file.
pub trait Bytes {
    type Error;

    /// The bytes in `range`, which lies within the file.
    fn at(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Self::Error>;
}

impl Bytes for File {
    type Error = io::Error;

    fn at(&self, range: Range<u64>) -> io::Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
    }
}

impl Bytes for &[u8] {
    type Error = Range<u64>;

    fn at(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Range<u64>> {
        slice(self, &range).map(Cow::from).ok_or(range)
    }
}

pub(super) fn slice<'a>(bytes: &'a [u8], range: &Range<u64>) -> Option<&'a [u8]> {
    bytes.get(usize::try_from(range.start).ok()?..usize::try_from(range.end).ok()?)
}

pub(super) fn extent(offset: impl Into<u64>, size: impl Into<u64>) -> Range<u64> {
    let offset = offset.into();
    offset..offset.saturating_add(size.into())
}

pub(super) fn table<T: pod::Pod>(bytes: &[u8]) -> &[T] {
    pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(items, _)| items)
}

/// The string at the start of `range`, in a file of `size` bytes.
pub(super) fn string_in<B: Bytes>(
    file: &B,
    size: u64,
    range: Range<u64>,
) -> Result<Vec<u8>, B::Error> {
    let end = range.end.min(size).min(range.start.saturating_add(STRING_SIZE));
    let bytes = file.at(range.start.min(end)..end)?;
    Ok(bytes[..bytes.find_byte(0).unwrap_or(bytes.len())].to_vec())
}

/// The header, its byte order, and where the program headers are.
pub(super) fn header<H: FileHeader<Endian = Endianness>>(
    head: &[u8],
) -> Option<(&H, Endianness, Range<u64>)> {
    let header = H::parse(head).ok()?;
    let endian = header.endian().ok()?;
    let size = u64::from(header.e_phnum(endian)) * size_of::<H::ProgramHeader>() as u64;
    Some((header, endian, extent(header.e_phoff(endian), size)))
}

/// The program headers.
#[derive(Clone, Copy)]
pub(super) struct Segments<'a, H: FileHeader> {
    pub(super) all: &'a [H::ProgramHeader],
    pub(super) endian: Endianness,
}

impl<'a, H: FileHeader<Endian = Endianness>> Segments<'a, H> {
    pub(super) fn of_type(
        self,
        kind: elf::ProgramType,
    ) -> impl DoubleEndedIterator<Item = &'a H::ProgramHeader> {
        self.all.iter().filter(move |segment| segment.p_type(self.endian) == kind)
    }

    /// Where the segments of one type lie in the file.
    pub(super) fn extents(
        self,
        kind: elf::ProgramType,
    ) -> impl DoubleEndedIterator<Item = Range<u64>> {
        let endian = self.endian;
        self.of_type(kind)
            .map(move |segment| extent(segment.p_offset(endian), segment.p_filesz(endian)))
    }

    /// The file offset that is loaded at `address`.
    pub(super) fn offset_of(self, address: u64) -> Option<u64> {
        self.of_type(elf::PT_LOAD).find_map(|load| {
            let range = extent(load.p_offset(self.endian), load.p_filesz(self.endian));
            let distance = address.checked_sub(load.p_vaddr(self.endian).into())?;
            let offset = range.start.checked_add(distance)?;
            range.contains(&offset).then_some(offset)
        })
    }
}
