//! The symbols that an ELF file offers to others, and those that the loader must find for it.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use object::{
    Endian, Endianness, elf,
    read::elf::{FileHeader, Sym},
};

use super::{
    dynamic::Dynamic,
    file::{Bytes, table},
};

/// Longer names, which only C++ templates have, are not checked.
const NAME_SIZE: usize = 512;
/// The most names that are kept of one file, in bytes.
const NAMES_SIZE: usize = 256 << 10;
/// The longest chain of a GNU hash table that is followed.
const CHAIN_LENGTH: u64 = 256;
/// The number of `R_*_COPY` on each machine.
const COPY_RELOCATIONS: [(elf::Machine, u32); 4] =
    [(elf::EM_X86_64, 5), (elf::EM_386, 5), (elf::EM_AARCH64, 1024), (elf::EM_ARM, 20)];

#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Symbols {
    /// The sorted GNU hashes of what it defines, without their lowest bit. A collision can only
    /// hide a missing symbol.
    defined: Vec<u32>,
    /// The names that every loader resolves at start, each ended by a NUL.
    immediate: Vec<u8>,
    /// The names that glibc resolves only at their first call.
    lazy: Vec<u8>,
    /// The variables that it defines itself, and that the loader fills from a library's.
    copied: Vec<u8>,
}

impl Symbols {
    pub fn defines(&self, name: &[u8]) -> bool {
        self.defined.binary_search(&hash(name)).is_ok()
    }

    /// The names that must be found in other objects at start.
    pub fn required(&self, with_lazy: bool) -> impl Iterator<Item = &[u8]> {
        let lazy = if with_lazy { &self.lazy[..] } else { &[] };
        self.immediate.split_str("\0").chain(lazy.split_str("\0")).filter(|name| !name.is_empty())
    }

    /// The names that some other object must define too.
    pub fn copied(&self) -> impl Iterator<Item = &[u8]> {
        self.copied.split_str("\0").filter(|name| !name.is_empty())
    }

    /// Roughly the memory that it takes.
    pub fn weight(&self) -> usize {
        96 + 4 * self.defined.len() + self.immediate.len() + self.lazy.len() + self.copied.len()
    }

    pub(super) fn read<H: FileHeader<Endian = Endianness>, B: Bytes>(
        dynamic: &Dynamic<'_, H, B>,
        machine: elf::Machine,
    ) -> Option<Self> {
        let mut defined = match dynamic.offset(elf::DT_GNU_HASH) {
            Some(offset) => hashes_in_gnu_table(dynamic, offset)?,
            None => hashes_of_names(dynamic)?,
        };
        defined.sort_unstable();
        defined.dedup();
        defined.shrink_to_fit();

        let (mut immediate, mut copied) = (BTreeSet::new(), BTreeSet::new());
        for (start, size, relative, addends) in [
            (elf::DT_RELA, elf::DT_RELASZ, elf::DT_RELACOUNT, true),
            (elf::DT_REL, elf::DT_RELSZ, elf::DT_RELCOUNT, false),
        ] {
            // The relative ones come first, are most of the table, and name no symbol.
            let skipped = dynamic.value(relative).unwrap_or(0);
            for Relocation { symbol, kind } in
                relocations(dynamic, [start, size], skipped, addends)?
            {
                if COPY_RELOCATIONS.contains(&(machine, kind)) {
                    copied.insert(symbol);
                } else {
                    immediate.insert(symbol);
                }
            }
        }
        let addends = dynamic.value(elf::DT_PLTREL) != Some(elf::DT_REL.0 as u64);
        let of_calls = relocations(dynamic, [elf::DT_JMPREL, elf::DT_PLTRELSZ], 0, addends)?;
        let mut lazy: BTreeSet<u32> = of_calls.iter().map(|relocation| relocation.symbol).collect();
        let binds_now = dynamic.value(elf::DT_BIND_NOW).is_some()
            || dynamic.has_flag(elf::DT_FLAGS, elf::DF_BIND_NOW.0)
            || dynamic.has_flag(elf::DT_FLAGS_1, elf::DF_1_NOW.0);
        if binds_now {
            immediate.append(&mut lazy);
        } else {
            // Some linkers let the first table span the second.
            immediate.retain(|index| !lazy.contains(index));
        }
        Some(Self {
            defined,
            immediate: names(dynamic, &immediate, true)?,
            lazy: names(dynamic, &lazy, true)?,
            copied: names(dynamic, &copied, false)?,
        })
    }
}

/// The hash of `DT_GNU_HASH`. Its table uses the lowest bit to end a chain.
fn hash(name: &[u8]) -> u32 {
    name.iter().fold(5381u32, |hash, byte| hash.wrapping_mul(33).wrapping_add((*byte).into())) & !1
}

fn words(bytes: &[u8], endian: Endianness) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(move |word| endian.read_u32(*word))
}

/// The table holds the hash of every symbol that can be looked up, so no name need be read.
fn hashes_in_gnu_table<H: FileHeader<Endian = Endianness>, B: Bytes>(
    dynamic: &Dynamic<'_, H, B>,
    offset: u64,
) -> Option<Vec<u32>> {
    let endian = dynamic.endian;
    let header: Vec<u64> = words(&dynamic.bytes(offset, 12)?, endian).map(u64::from).collect();
    let [bucket_count, first_symbol, bloom_words] = header[..] else { return None };
    let buckets = offset + 16 + bloom_words * size_of::<H::Word>() as u64;
    let last_chain = words(&dynamic.bytes(buckets, 4 * bucket_count)?, endian).max().unwrap_or(0);
    if last_chain == 0 {
        return Some(Vec::new());
    }
    let chains = buckets + 4 * bucket_count;
    let before_last = u64::from(last_chain).checked_sub(first_symbol)?;
    for count in before_last..before_last + CHAIN_LENGTH {
        let word = words(&dynamic.bytes(chains + 4 * count, 4)?, endian).next()?;
        if word & 1 == 1 {
            let all = dynamic.bytes(chains, 4 * (count + 1))?;
            return Some(words(&all, endian).map(|hash| hash & !1).collect());
        }
    }
    None
}

/// For a file that has only the older `DT_HASH`, which gives the number of symbols.
fn hashes_of_names<H: FileHeader<Endian = Endianness>, B: Bytes>(
    dynamic: &Dynamic<'_, H, B>,
) -> Option<Vec<u32>> {
    let endian = dynamic.endian;
    let header = dynamic.bytes(dynamic.offset(elf::DT_HASH)?, 8)?;
    // s390x writes this table in 64-bit words, so that its first word reads as 0.
    let [1..=u32::MAX, count] = words(&header, endian).collect::<Vec<_>>()[..] else { return None };
    let size = u64::from(count) * size_of::<H::Sym>() as u64;
    let symbols = dynamic.bytes(dynamic.offset(elf::DT_SYMTAB)?, size)?;
    let strings = &dynamic.strings;
    let strings = dynamic.bytes(strings.start, strings.end.checked_sub(strings.start)?)?;
    let defined = table::<H::Sym>(&symbols).iter().filter(|symbol| !symbol.is_undefined(endian));
    Some(defined.filter_map(|symbol| name_at(&strings, symbol.st_name(endian))).map(hash).collect())
}

fn name_at(strings: &[u8], offset: u32) -> Option<&[u8]> {
    let rest = strings.get(offset as usize..)?;
    let length = rest[..rest.len().min(NAME_SIZE)].find_byte(0)?;
    Some(&rest[..length])
}

struct Relocation {
    /// Its index in the symbol table.
    symbol: u32,
    kind: u32,
}

/// The entries of a relocation table that name a symbol, after its first `skipped` entries.
fn relocations<H: FileHeader<Endian = Endianness>, B: Bytes>(
    dynamic: &Dynamic<'_, H, B>,
    [start, size]: [elf::DynamicTag; 2],
    skipped: u64,
    addends: bool,
) -> Option<Vec<Relocation>> {
    let size = dynamic.value(size).unwrap_or(0);
    if size == 0 {
        return Some(Vec::new());
    }
    let word = size_of::<H::Word>();
    let entry_size = word * if addends { 3 } else { 2 };
    let skipped = skipped.checked_mul(entry_size as u64)?;
    let offset = dynamic.offset(start)?.checked_add(skipped)?;
    let entries = dynamic.bytes(offset, size.checked_sub(skipped)?)?;
    let mut found = Vec::new();
    for entry in entries.chunks_exact(entry_size) {
        let mut info = words(&entry[word..2 * word], dynamic.endian);
        let (symbol, kind) = match (info.next()?, info.next(), dynamic.endian) {
            (both, None, _) => (both >> 8, both & 0xff),
            (symbol, Some(kind), Endianness::Big) | (kind, Some(symbol), Endianness::Little) => {
                (symbol, kind)
            }
        };
        if symbol != 0 {
            found.push(Relocation { symbol, kind });
        }
    }
    Some(found)
}

/// The names of those symbols among `indices` that are not weak, and are `undefined` or not.
fn names<H: FileHeader<Endian = Endianness>, B: Bytes>(
    dynamic: &Dynamic<'_, H, B>,
    indices: &BTreeSet<u32>,
    undefined: bool,
) -> Option<Vec<u8>> {
    let endian = dynamic.endian;
    let Some(last) = indices.last() else { return Some(Vec::new()) };
    let size = (u64::from(*last) + 1) * size_of::<H::Sym>() as u64;
    let bytes = dynamic.bytes(dynamic.offset(elf::DT_SYMTAB)?, size)?;
    let symbols = table::<H::Sym>(&bytes);
    let mut offsets = Vec::new();
    for index in indices {
        let symbol = symbols.get(*index as usize)?;
        if symbol.is_undefined(endian) == undefined && symbol.st_bind() == elf::STB_GLOBAL {
            offsets.push(symbol.st_name(endian));
        }
    }
    let Some(furthest) = offsets.iter().max() else { return Some(Vec::new()) };
    let table_size = dynamic.strings.end.checked_sub(dynamic.strings.start)?;
    let size = table_size.min(u64::from(*furthest) + NAME_SIZE as u64);
    let strings = dynamic.bytes(dynamic.strings.start, size)?;
    let mut names = Vec::new();
    for name in offsets.into_iter().filter_map(|offset| name_at(&strings, offset)) {
        if names.len() > NAMES_SIZE {
            break;
        }
        names.extend_from_slice(name);
        names.push(0);
    }
    names.shrink_to_fit();
    Some(names)
}
