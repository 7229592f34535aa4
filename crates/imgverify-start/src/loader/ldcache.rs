//! What glibc's loader knows before it looks at a program: `ld.so.cache` and its built-in folders.

use bstr::ByteSlice;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER: usize = 48;
/// A library has one entry for each architecture and CPU level.
const ENTRIES_PER_NAME: usize = 16;

/// The paths that the cache gives for the library `name`, in its order.
pub(crate) fn lookup<'a>(cache: &'a [u8], name: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    // Before glibc 2.32 a table in an older format comes first.
    let cache = cache.find(MAGIC).map_or(&[][..], |start| &cache[start..]);
    let big_endian = cache.get(28).is_some_and(|flags| flags & 3 == 3);
    let number = move |bytes: &[u8]| {
        let bytes = *bytes.first_chunk()?;
        Some(if big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) } as usize)
    };
    let string = move |field: &[u8]| cache.get(number(field)?..)?.split_str(b"\0").next();
    let count = cache.get(MAGIC.len()..).and_then(number).unwrap_or(0);
    let entries = cache.get(HEADER..).unwrap_or_default().as_chunks::<24>().0.iter().take(count);
    let named = move |entry: &&[u8; 24]| {
        let rest = number(&entry[4..]).and_then(|at| cache.get(at..)?.strip_prefix(name));
        rest.is_some_and(|rest| rest.starts_with(b"\0"))
    };
    entries.filter(named).take(ENTRIES_PER_NAME).filter_map(move |entry| string(&entry[8..]))
}

/// The folders that are compiled into a loader. They differ between distributions, and are stored
/// as a run of strings that each start and end with a slash.
pub(crate) fn built_in_folders(loader: &[u8]) -> Vec<Vec<u8>> {
    let is_folder =
        |text: &[u8]| text.starts_with(b"/") && text.ends_with(b"/") && text.contains_str("/lib");
    let Some(first) = loader
        .find_iter(b"\0/")
        .map(|at| &loader[at + 1..])
        .find(|rest| rest[..rest.len().min(4096)].split_str(b"\0").next().is_some_and(is_folder))
    else {
        return Vec::new();
    };
    first.split_str(b"\0").take_while(|text| is_folder(text)).take(64).map(<[u8]>::to_vec).collect()
}
