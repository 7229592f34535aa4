//! What the cache keeps of a layer: its file list with a BLAKE3 hash of each file, and no file's bytes.
//!
//! An entry is named after the diff ID that the same pass computed, so it is true of that layer
//! wherever the bytes came from. docs/reference.md gives the format, which is promised to users.

use std::{io, sync::Arc};

use super::{
    Bodies,
    codec::Compression,
    listing::{Action, Builder, Entry, Listing},
    meta::{IMPLICIT_DIRECTORY, Kind, Meta},
    tar::Header,
};
use crate::{
    Digest,
    cache::{
        Cache, Key, Lookup,
        record::{Decoder, Encoder, damaged},
    },
    fs::path,
};

pub type FileHash = [u8; blake3::OUT_LEN];

/// An action is stored as its position here, and so is a compression below.
const ACTIONS: [Action; 9] = [
    Action::Create(Kind::File),
    Action::Create(Kind::Directory),
    Action::Create(Kind::Symlink),
    Action::Create(Kind::CharDevice),
    Action::Create(Kind::BlockDevice),
    Action::Create(Kind::Fifo),
    Action::HardLink,
    Action::Whiteout,
    Action::Opaque,
];
const COMPRESSIONS: [Compression; 3] = [Compression::None, Compression::Gzip, Compression::Zstd];

/// Set in an entry's first number if its directory, or its metadata, is not that of the entry before.
const NEW_PARENT: u8 = 0x10;
const NEW_META: u8 = 0x20;

/// Hashes the files of a layer as they stream past.
#[derive(Default)]
pub struct FileHasher {
    /// The entry that [`Bodies::begin`] has started.
    entry: u32,
    current: blake3::Hasher,
    hashes: Vec<(u32, FileHash)>,
}

impl FileHasher {
    pub fn finish(self) -> FileHashes {
        FileHashes(self.hashes)
    }
}

impl Bodies for FileHasher {
    fn begin(&mut self, index: u32, _: &[u8], _: &Header) {
        self.entry = index;
    }

    fn chunk(&mut self, bytes: &[u8]) {
        self.current.update(bytes);
    }

    fn end(&mut self) {
        if self.current.count() > 0 {
            self.hashes.push((self.entry, self.current.finalize().into()));
            self.current.reset();
        }
    }
}

/// The hash of each regular file that is not empty, in the order of the entries.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct FileHashes(Vec<(u32, FileHash)>);

impl FileHashes {
    pub fn get(&self, entry: u32) -> Option<&FileHash> {
        let position = self.0.binary_search_by_key(&entry, |(index, _)| *index).ok()?;
        Some(&self.0[position].1)
    }
}

/// A layer as the cache has it.
#[derive(Debug)]
pub struct CachedLayer {
    pub listing: Arc<Listing>,
    pub hashes: FileHashes,
    /// The size of the uncompressed tar.
    pub unpacked_size: u64,
}

fn has_hash(action: Action, size: u64) -> bool {
    action == Action::Create(Kind::File) && size > 0
}

fn position_in<T: PartialEq>(table: &[T], value: T) -> io::Result<u8> {
    let position = table.iter().position(|known| *known == value);
    position.map(|position| position as u8).ok_or(io::ErrorKind::InvalidInput.into())
}

impl CachedLayer {
    pub fn load(cache: &Cache, diff_id: Digest) -> Lookup<Self> {
        cache.read(Key::Layer(diff_id), |input| Self::decode(input, diff_id))
    }

    pub(super) fn store(&self, cache: &Cache, diff_id: Digest) {
        cache.keep(Key::Layer(diff_id), |out| self.encode(out));
    }

    fn encode(&self, out: &mut Encoder<'_>) -> io::Result<()> {
        out.number(self.unpacked_size)?;
        out.number(self.listing.count())?;
        let mut parent: &[u8] = b"";
        let mut meta = &IMPLICIT_DIRECTORY;
        for (index, entry) in self.listing.entries() {
            let mut first = position_in(&ACTIONS, entry.action)?;
            if entry.parent != parent {
                first |= NEW_PARENT;
            }
            if entry.meta != meta {
                first |= NEW_META;
            }
            (parent, meta) = (entry.parent, entry.meta);
            out.number(first)?;
            if first & NEW_PARENT != 0 {
                out.bytes(parent)?;
            }
            if first & NEW_META != 0 {
                encode_meta(meta, out)?;
            }
            out.bytes(entry.name)?;
            out.bytes(entry.link)?;
            out.number(entry.size)?;
            if has_hash(entry.action, entry.size) {
                out.array(self.hashes.get(index).ok_or(io::ErrorKind::InvalidInput)?)?;
            }
        }
        Ok(())
    }

    fn decode(input: &mut Decoder, diff_id: Digest) -> io::Result<Self> {
        let unpacked_size = input.number()?;
        let mut builder = Builder::default();
        let mut hashes = Vec::new();
        let mut parent = Vec::new();
        let mut meta = IMPLICIT_DIRECTORY.clone();
        for _ in 0..input.number::<u32>()? {
            let first: u8 = input.number()?;
            let action = usize::from(first & !(NEW_PARENT | NEW_META));
            let action = *ACTIONS.get(action).ok_or_else(damaged)?;
            if first & NEW_PARENT != 0 {
                parent = input.bytes()?;
                if path::rooted(&parent) != parent {
                    return Err(damaged());
                }
            }
            if first & NEW_META != 0 {
                meta = decode_meta(input)?;
            }
            let (name, link, size) = (input.bytes()?, input.bytes()?, input.number()?);
            // No entry may lead out of a snapshot, whoever wrote it.
            if name.contains(&b'/') || matches!(&name[..], b"" | b"." | b"..") {
                return Err(damaged());
            }
            let entry =
                Entry { action, parent: &parent, name: &name, link: &link, size, meta: &meta };
            let index = builder.add(entry).map_err(|_| damaged())?;
            if has_hash(action, size) {
                hashes.push((index, input.array()?));
            }
        }
        let listing = Arc::new(builder.finish().with_diff_id(Some(diff_id)));
        Ok(Self { listing, hashes: FileHashes(hashes), unpacked_size })
    }
}

fn encode_meta(meta: &Meta, out: &mut Encoder<'_>) -> io::Result<()> {
    for number in [meta.mode, meta.uid, meta.gid, meta.xattrs.len() as u32] {
        out.number(number)?;
    }
    for (name, value) in &meta.xattrs {
        out.bytes(name)?;
        out.bytes(value)?;
    }
    Ok(())
}

fn decode_meta(input: &mut Decoder) -> io::Result<Meta> {
    let (mode, uid, gid) = (input.number()?, input.number()?, input.number()?);
    let mut xattrs = Vec::new();
    for _ in 0..input.number::<u32>()? {
        xattrs.push((input.bytes()?, input.bytes()?));
    }
    Ok(Meta { mode, uid, gid, xattrs })
}

/// What a blob was once seen to decode to. A blob with the same digest needs no decoding again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CachedBlob {
    pub(crate) compression: Compression,
    pub(crate) diff_id: Digest,
}

impl CachedBlob {
    /// How the blob `digest` is compressed, if it is known to decode to `diff_id`.
    pub fn compression_of(cache: &Cache, digest: Digest, diff_id: Digest) -> Option<Compression> {
        if digest == diff_id {
            return Some(Compression::None);
        }
        let blob = cache.read(Key::Blob(digest), |input| {
            let compression = *COMPRESSIONS.get(input.number::<usize>()?).ok_or_else(damaged)?;
            Ok(Self { compression, diff_id: Digest::from_bytes(input.array()?) })
        });
        blob.found().filter(|blob| blob.diff_id == diff_id).map(|blob| blob.compression)
    }

    pub(super) fn store(self, cache: &Cache, digest: Digest) {
        if digest == self.diff_id {
            return;
        }
        cache.keep(Key::Blob(digest), |out| {
            out.number(position_in(&COMPRESSIONS, self.compression)?)?;
            out.array(self.diff_id.as_bytes())
        });
    }
}

#[cfg(test)]
mod tests {
    use ::tar::{EntryType, Header};

    use super::*;
    use crate::{Options, Run, layer::Pass};

    /// A layer with every kind of entry.
    fn layer() -> Vec<u8> {
        let mut tar = ::tar::Builder::new(Vec::new());
        let entries = [
            ("etc", EntryType::Directory, ""),
            ("etc/empty", EntryType::Regular, ""),
            ("etc/motd", EntryType::Regular, "hello"),
            ("etc/twin", EntryType::Link, "etc/motd"),
            ("etc/.wh.gone", EntryType::Regular, ""),
            ("var/.wh..wh..opq", EntryType::Regular, ""),
            ("link", EntryType::Symlink, "etc"),
            ("dev/null", EntryType::Char, ""),
            ("dev/sda", EntryType::Block, ""),
            ("dev/pipe", EntryType::Fifo, ""),
        ];
        for (number, (path, kind, text)) in (0..).zip(entries) {
            let body = if kind == EntryType::Regular { text } else { "" };
            let mut header = Header::new_ustar();
            header.set_entry_type(kind);
            header.set_size(body.len() as u64);
            header.set_mode(0o4750);
            header.set_uid(u64::from(number / 3) * 70_000);
            header.set_gid(5);
            header.set_mtime(0);
            header.set_device_major(number).unwrap();
            header.set_device_minor(3).unwrap();
            if body != text {
                header.set_link_name(text).unwrap();
            }
            if !body.is_empty() {
                tar.append_pax_extensions([("SCHILY.xattr.user.note", &b"a\0b"[..])]).unwrap();
            }
            tar.append_data(&mut header, path, body.as_bytes()).unwrap();
        }
        tar.into_inner().unwrap()
    }

    fn entries(listing: &Listing) -> Vec<String> {
        listing.entries().map(|entry| format!("{entry:?}")).collect()
    }

    #[test]
    fn a_pass_stores_what_it_listed_in_the_promised_format() {
        let (folder, tar) = (tempfile::tempdir().unwrap(), layer());
        let run = Run::new(&Options::default().cache(folder.path()));
        let scan = Pass::new(&run, tar.len() as u64).scan(&mut &tar[..], None).unwrap().unwrap();
        let (cache, diff_id) = (run.cache().unwrap(), Digest::of(&tar));

        let cached = CachedLayer::load(cache, diff_id).found().unwrap();
        assert_eq!(cached.listing.count(), 10);
        assert_eq!(entries(&cached.listing), entries(&scan.listing.unwrap()));
        assert_eq!(cached.unpacked_size, tar.len() as u64);
        assert_eq!(cached.hashes.0, [(2, *blake3::hash(b"hello").as_bytes())]);

        // Users carry these files between releases. Another encoding needs another folder than v1.
        let file = std::fs::read(cache.locate(Key::Layer(diff_id))).unwrap();
        let fields = &file[..file.len() - blake3::OUT_LEN];
        assert_eq!(Digest::of(fields).short(), "sha256:2921b9eae63b");
    }

    #[test]
    fn a_layer_that_is_cut_short_is_not_stored() {
        let (folder, tar) = (tempfile::tempdir().unwrap(), layer());
        let run = Run::new(&Options::default().cache(folder.path()));
        let cut = &tar[..700];
        let scan = Pass::new(&run, 700).scan(&mut { cut }, None).unwrap().unwrap();
        assert!(scan.listing.is_err());
        let cached = CachedLayer::load(run.cache().unwrap(), Digest::of(cut));
        assert!(matches!(cached, Lookup::Absent));
    }
}
