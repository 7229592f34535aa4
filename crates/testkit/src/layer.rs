//! Layers, written entry by entry.

use tar::{EntryType, Header};

#[derive(Clone)]
struct Entry {
    kind: EntryType,
    path: Vec<u8>,
    link: Vec<u8>,
    mode: u32,
    owner: (u64, u64),
    device: (u32, u32),
    xattrs: Vec<(String, Vec<u8>)>,
    body: Vec<u8>,
}

/// A tar in the making. `mode`, `owner` and `xattr` apply to the last entry.
#[derive(Clone, Default)]
pub struct Layer(Vec<Entry>);

impl Layer {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn entry(
        mut self,
        kind: EntryType,
        path: impl AsRef<[u8]>,
        mode: u32,
        link: &str,
        body: impl AsRef<[u8]>,
    ) -> Self {
        let (path, body) = (path.as_ref().into(), body.as_ref().into());
        self.0.push(Entry {
            kind,
            path,
            link: link.into(),
            mode,
            owner: (0, 0),
            device: (0, 0),
            xattrs: Vec::new(),
            body,
        });
        self
    }

    pub fn file(self, path: impl AsRef<[u8]>, body: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o644, "", body)
    }

    pub fn program(self, path: &str, body: impl AsRef<[u8]>) -> Self {
        self.file(path, body).mode(0o755)
    }

    pub fn dir(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, 0o755, "", "")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, 0o777, target, "")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, 0o644, target, "")
    }

    pub fn fifo(self, path: &str) -> Self {
        self.entry(EntryType::Fifo, path, 0o644, "", "")
    }

    pub fn device(self, path: &str, major: u32, minor: u32) -> Self {
        self.entry(EntryType::Char, path, 0o666, "", "").last(|entry| entry.device = (major, minor))
    }

    pub fn whiteout(self, path: &str) -> Self {
        let (parent, name) = path.rsplit_once('/').unwrap_or((".", path));
        self.file(format!("{parent}/.wh.{name}"), "")
    }

    pub fn opaque(self, directory: &str) -> Self {
        self.file(format!("{directory}/.wh..wh..opq"), "")
    }

    pub fn mode(self, mode: u32) -> Self {
        self.last(|entry| entry.mode = mode)
    }

    pub fn owner(self, uid: u64, gid: u64) -> Self {
        self.last(|entry| entry.owner = (uid, gid))
    }

    pub fn xattr(self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.last(|entry| {
            entry.xattrs.push((format!("SCHILY.xattr.{name}"), value.as_ref().into()))
        })
    }

    /// Gives the last entry these effective and permitted file capabilities.
    pub fn capabilities(self, set: u32) -> Self {
        self.xattr(
            "security.capability",
            [0x0200_0001, set, 0, 0, 0].map(u32::to_le_bytes).concat(),
        )
    }

    /// Gives the last entry an ACL with one named user. Its mode still decides the mask.
    pub fn acl(self, uid: u32, permissions: u16) -> Self {
        let entries = [
            (1u16, 7, u32::MAX),
            (2, permissions, uid),
            (4, 0, u32::MAX),
            (16, 7, u32::MAX),
            (32, 0, u32::MAX),
        ];
        let entries = entries.map(|(tag, permissions, id)| {
            [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat()
        });
        self.xattr(
            "system.posix_acl_access",
            [2u32.to_le_bytes().to_vec(), entries.concat()].concat(),
        )
    }

    fn last(mut self, change: impl FnOnce(&mut Entry)) -> Self {
        change(self.0.last_mut().expect("an entry to change"));
        self
    }

    pub fn tar(&self) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for entry in &self.0 {
            let mut header = Header::new_ustar();
            let mut records: Vec<_> =
                entry.xattrs.iter().map(|(name, value)| (name.as_str(), &value[..])).collect();
            // Names are written as they are, since the tar crate would clean or refuse the odd ones.
            let old = header.as_old_mut();
            for (field, key, text) in
                [(&mut old.name, "path", &entry.path), (&mut old.linkname, "linkpath", &entry.link)]
            {
                field[..text.len().min(100)].copy_from_slice(&text[..text.len().min(100)]);
                records.extend((text.len() > 100).then_some((key, &text[..])));
            }
            header.set_entry_type(entry.kind);
            header.set_mode(entry.mode);
            header.set_uid(entry.owner.0);
            header.set_gid(entry.owner.1);
            header.set_mtime(1_700_000_000);
            header.set_size(entry.body.len() as u64);
            header.set_device_major(entry.device.0).unwrap();
            header.set_device_minor(entry.device.1).unwrap();
            header.set_cksum();
            builder.append_pax_extensions(records).unwrap();
            builder.append(&header, &entry.body[..]).unwrap();
        }
        builder.into_inner().unwrap()
    }
}
