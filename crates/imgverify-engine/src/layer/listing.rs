//! A layer's file list, kept small: an entry is 32 bytes and its last name.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
};

use bstr::ByteSlice;

use super::{
    Fault,
    keep::{Kept, KeptFiles, NO_SLOT},
    meta::{self, Kind, Meta},
    tar::{EntryType, Header},
};
use crate::{Digest, Limit, fs::path, run::limit};

pub const WHITEOUT_PREFIX: &[u8] = b".wh.";
pub const OPAQUE_MARKER: &[u8] = b".wh..wh..opq";

/// What an entry does when it is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Create(Kind),
    HardLink,
    Whiteout,
    Opaque,
}

#[derive(Clone, Copy, Debug)]
struct Packed {
    /// A file's size, or a device's major and minor numbers.
    size: u64,
    parent: u32,
    /// Where the name starts in `Listing::text`. The link target follows it.
    name: u32,
    meta: u32,
    kept: u32,
    name_len: u16,
    link_len: u16,
    action: Action,
}

/// The entries of one layer, in the order of its tar.
#[derive(Debug, Default)]
pub struct Listing {
    entries: Vec<Packed>,
    text: Vec<u8>,
    parents: Vec<Range<u32>>,
    metas: Vec<Meta>,
    kept: Vec<Kept>,
    /// Absent if it was not made from a whole layer.
    diff_id: Option<Digest>,
}

/// One entry of a [`Listing`].
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub action: Action,
    /// The rooted path of its directory, cleaned but not resolved.
    pub parent: &'a [u8],
    pub name: &'a [u8],
    pub link: &'a [u8],
    /// A file's size, or a device's major and minor numbers.
    pub size: u64,
    pub meta: &'a Meta,
}

impl Entry<'_> {
    pub(crate) fn path(&self) -> Vec<u8> {
        path::join(self.parent, self.name)
    }

    /// Whether a rootless containerd gives it an owner: it skips devices, and markers leave no file.
    pub fn is_owned(&self) -> bool {
        use {Action::*, Kind::*};
        !matches!(self.action, Whiteout | Opaque | Create(CharDevice | BlockDevice))
    }
}

/// A device's numbers, as [`Entry::size`] holds them.
pub(crate) fn device(major: u32, minor: u32) -> u64 {
    u64::from(major) << 32 | u64::from(minor)
}

impl Listing {
    pub fn count(&self) -> u32 {
        self.entries.len() as u32
    }

    /// The diff ID of the layer that it lists.
    pub fn diff_id(&self) -> Option<Digest> {
        self.diff_id
    }

    pub(crate) fn with_diff_id(self, diff_id: Option<Digest>) -> Self {
        Self { diff_id, ..self }
    }

    pub(crate) fn entry(&self, index: u32) -> Entry<'_> {
        let packed = &self.entries[index as usize];
        let parent = &self.parents[packed.parent as usize];
        let (name, rest) = self.text[packed.name as usize..].split_at(packed.name_len.into());
        Entry {
            action: packed.action,
            parent: &self.text[parent.start as usize..parent.end as usize],
            name,
            link: &rest[..packed.link_len.into()],
            size: packed.size,
            meta: &self.metas[packed.meta as usize],
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = (u32, Entry<'_>)> {
        (0..self.count()).map(|index| (index, self.entry(index)))
    }

    /// What was kept of a regular file's bytes.
    pub(crate) fn kept(&self, index: u32) -> &Kept {
        static NOTHING: Kept = Kept::Lacking(Vec::new());
        self.kept.get(self.entries[index as usize].kept as usize).unwrap_or(&NOTHING)
    }
}

#[derive(Default)]
pub struct Builder {
    listing: Listing,
    metas: HashMap<Meta, u32>,
    kept: KeptFiles,
    meta_bytes: usize,
    counted_bytes: usize,
}

impl Builder {
    /// Adds a tar entry at the rooted `path` by containerd's rules, and returns its index.
    pub(super) fn add_header(&mut self, path: &[u8], header: &Header) -> Result<u32, Fault> {
        let (parent, name) = path::split(path);
        let invalid = |why: &str| Err(Fault::Invalid(format!("{}: {why}", path.as_bstr())));
        let action = match (name.strip_prefix(WHITEOUT_PREFIX), header.kind) {
            _ if name == OPAQUE_MARKER => Action::Opaque,
            (Some(b"" | b"." | b".."), _) => return invalid("invalid whiteout name"),
            (Some(_), _) => Action::Whiteout,
            (None, EntryType::Regular) => Action::Create(Kind::File),
            (None, EntryType::Directory) => Action::Create(Kind::Directory),
            (None, EntryType::Symlink) if header.link.is_empty() => {
                return invalid("the link has no target");
            }
            (None, EntryType::Symlink) => Action::Create(Kind::Symlink),
            (None, EntryType::Link) => Action::HardLink,
            (None, EntryType::Char) => Action::Create(Kind::CharDevice),
            (None, EntryType::Block) => Action::Create(Kind::BlockDevice),
            (None, EntryType::Fifo) => Action::Create(Kind::Fifo),
            (None, other) => {
                return invalid(&format!("unhandled tar header type {}", other.to_byte()));
            }
        };
        let name = if action == Action::Whiteout { &name[WHITEOUT_PREFIX.len()..] } else { name };
        if path.contains(&0) || path::names(parent).chain([name]).any(|name| name.len() > 255) {
            return invalid("Linux allows no such file name");
        }
        let size = match action {
            Action::Create(Kind::CharDevice | Kind::BlockDevice) => {
                device(header.device.0, header.device.1)
            }
            _ => header.size,
        };
        let linked = matches!(action, Action::HardLink | Action::Create(Kind::Symlink));
        let link = if linked { &header.link[..] } else { &[] };
        Ok(self.add(Entry { action, parent, name, link, size, meta: &meta_of(header, action) })?)
    }

    pub fn add(&mut self, entry: Entry<'_>) -> Result<u32, Limit> {
        limit::check(Limit::ListingSize, self.size() as u64)?;
        let listing = &mut self.listing;
        limit::check(Limit::Entries, u64::from(listing.count()) + 1)?;
        let longest = (entry.parent.len() + entry.name.len()).max(entry.link.len());
        limit::check(Limit::PathLength, longest as u64)?;

        let last = listing
            .parents
            .last()
            .map(|range| &listing.text[range.start as usize..range.end as usize]);
        if last != Some(entry.parent) {
            let start = listing.text.len() as u32;
            listing.text.extend_from_slice(entry.parent);
            listing.parents.push(start..listing.text.len() as u32);
        }
        let meta = self.metas.get(entry.meta).copied().unwrap_or_else(|| {
            for (name, value) in &entry.meta.xattrs {
                self.meta_bytes += 128 + 2 * (name.len() + value.len());
            }
            listing.metas.push(entry.meta.clone());
            *self.metas.entry(entry.meta.clone()).or_insert(listing.metas.len() as u32 - 1)
        });
        listing.entries.push(Packed {
            size: entry.size,
            parent: listing.parents.len() as u32 - 1,
            name: listing.text.len() as u32,
            meta,
            kept: NO_SLOT,
            name_len: entry.name.len() as u16,
            link_len: entry.link.len() as u16,
            action: entry.action,
        });
        listing.text.extend_from_slice(entry.name);
        listing.text.extend_from_slice(entry.link);
        Ok(listing.count() - 1)
    }

    /// Whether the entry `index` makes a regular file. A whiteout can have a body too.
    pub(super) fn is_file(&self, index: u32) -> bool {
        self.listing.entries[index as usize].action == Action::Create(Kind::File)
    }

    /// Records what was kept of the last entry.
    pub(super) fn keep(&mut self, kept: Kept, requested: bool) {
        if let Some(last) = self.listing.entries.last_mut() {
            last.kept = self.kept.add(kept, requested);
        }
    }

    /// Roughly the memory that the listing takes.
    fn size(&self) -> usize {
        let Listing { entries, text, parents, metas, .. } = &self.listing;
        let lists = size_of_val(&entries[..]) + size_of_val(&parents[..]);
        lists + 4 * size_of_val(&metas[..]) + text.len() + self.meta_bytes + self.kept.weight()
    }

    /// What it has gained since the last call.
    pub(super) fn take_growth(&mut self) -> u64 {
        let size = self.size();
        (size - std::mem::replace(&mut self.counted_bytes, size)) as u64
    }

    pub fn finish(mut self) -> Listing {
        self.listing.kept = self.kept.files;
        self.listing.entries.shrink_to_fit();
        self.listing.text.shrink_to_fit();
        self.listing.parents.shrink_to_fit();
        self.listing.metas.shrink_to_fit();
        self.listing.kept.shrink_to_fit();
        self.listing
    }
}

fn meta_of(header: &Header, action: Action) -> Meta {
    let holds_xattrs =
        matches!(action, Action::Create(Kind::File | Kind::Directory) | Action::HardLink);
    let kept = |(name, value): &&(Vec<u8>, Vec<u8>)| {
        holds_xattrs && !value.is_empty() && meta::is_image_xattr(name)
    };
    // lchown takes 32 bits, and leaves the owner alone for -1.
    let id = |id: u64| if id as u32 == u32::MAX { 0 } else { id as u32 };
    let xattrs: BTreeMap<_, _> = header.xattrs.iter().filter(kept).cloned().collect();
    Meta {
        mode: if action == Action::Create(Kind::Symlink) { 0o777 } else { header.mode & 0o7777 },
        uid: id(header.uid),
        gid: id(header.gid),
        xattrs: xattrs.into_iter().collect(),
    }
}
