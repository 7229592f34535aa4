//! The snapshots: the overlayfs snapshotter's layout, with mounts of type `fuse3.fuse-overlayfs`.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, DirBuilder, File},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::PathBuf,
};

use containerd_client::{services::v1::snapshots::Info, types::Mount};
use tonic::Status;

pub const VIEW: u8 = 1;
pub const ACTIVE: u8 = 2;
const COMMITTED: u8 = 3;

#[derive(Clone)]
pub struct Snapshot {
    pub id: u64,
    pub kind: u8,
    pub parent: String,
    pub size: u64,
    pub inodes: u64,
}

pub struct Store {
    root: PathBuf,
    /// Opened at the first call, as upstream's is.
    database: Option<File>,
    pub snapshots: BTreeMap<String, Snapshot>,
    last_id: u64,
}

impl Store {
    pub fn open(root: PathBuf) -> Self {
        DirBuilder::new().recursive(true).mode(0o700).create(root.join("snapshots")).unwrap();
        let file = fs::read(root.join("metadata.db")).unwrap_or_default();
        let (last_id, snapshots) = crate::database::load(&file).unwrap_or_default();
        Self { root, database: None, snapshots, last_id }
    }

    pub fn open_database(&mut self) {
        if self.database.is_none() {
            self.database = Some(
                File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .mode(0o600)
                    .open(self.root.join("metadata.db"))
                    .unwrap(),
            );
            if self.snapshots.is_empty() {
                self.save().unwrap();
            }
        }
    }

    fn save(&self) -> Result<(), Status> {
        Ok(crate::database::save(self.database.as_ref().unwrap(), self.last_id, &self.snapshots)?)
    }

    fn folder(&self, snapshot: &Snapshot) -> PathBuf {
        self.root.join(format!("snapshots/{}", snapshot.id))
    }

    pub fn get(&self, key: &str) -> Result<&Snapshot, Status> {
        self.snapshots
            .get(key)
            .ok_or_else(|| Status::not_found(format!("snapshot {key} does not exist")))
    }

    pub fn info(&self, key: &str) -> Result<Info, Status> {
        let own = self.get(key)?;
        Ok(Info {
            name: key.into(),
            parent: own.parent.clone(),
            kind: own.kind.into(),
            ..Info::default()
        })
    }

    pub fn create(&mut self, key: String, parent: String, kind: u8) -> Result<Vec<Mount>, Status> {
        if self.snapshots.contains_key(&key) {
            return Err(Status::already_exists(key));
        } else if !parent.is_empty() {
            fs::metadata(self.folder(self.get(&parent)?).join("fs"))
                .map_err(|error| Status::unknown(format!("failed to stat parent: {error}")))?;
        }
        self.last_id += 1;
        let snapshot = Snapshot { id: self.last_id, kind, parent, size: 0, inodes: 0 };
        // These modes are subject to the umask, which is the point of some tests.
        for (name, mode) in [("", 0o700), ("fs", 0o755), ("work", 0o711)] {
            DirBuilder::new().mode(mode).create(self.folder(&snapshot).join(name))?;
        }
        self.snapshots.insert(key.clone(), snapshot);
        self.save()?;
        self.mounts(&key)
    }

    pub fn mounts(&self, key: &str) -> Result<Vec<Mount>, Status> {
        let own = self.get(key)?;
        let path = |snapshot: &Snapshot, name: &str| {
            self.folder(snapshot).join(name).display().to_string()
        };
        let parents = std::iter::successors(self.snapshots.get(&own.parent), |parent| {
            self.snapshots.get(&parent.parent)
        });
        let lower: Vec<_> = parents.map(|parent| path(parent, "fs")).collect();
        let mount = |kind: &str, source: &str, options| {
            Ok(vec![Mount {
                r#type: kind.into(),
                source: source.into(),
                options,
                ..Mount::default()
            }])
        };
        let mut options = vec![format!("lowerdir={}", lower.join(":"))];
        match (own.kind, &lower[..]) {
            (_, []) => return mount("bind", &path(own, "fs"), vec!["rw".into(), "rbind".into()]),
            (VIEW, [only]) => return mount("bind", only, vec!["ro".into(), "rbind".into()]),
            (VIEW, _) => {}
            _ => options.extend([
                format!("workdir={}", path(own, "work")),
                format!("upperdir={}", path(own, "fs")),
            ]),
        }
        mount("fuse3.fuse-overlayfs", "overlay", options)
    }

    pub fn commit(&mut self, name: String, key: &str) -> Result<(), Status> {
        if self.snapshots.contains_key(&name) {
            return Err(Status::already_exists(name));
        }
        let (mut snapshot, mut seen) =
            (Snapshot { kind: COMMITTED, ..self.get(key)?.clone() }, HashSet::new());
        for entry in walkdir::WalkDir::new(self.folder(&snapshot).join("fs")) {
            let found = entry.map_err(std::io::Error::from)?.path().symlink_metadata()?;
            if seen.insert(found.ino()) {
                (snapshot.size, snapshot.inodes) =
                    (snapshot.size + found.blocks() * 512, snapshot.inodes + 1);
            }
        }
        self.snapshots.remove(key);
        self.snapshots.insert(name, snapshot);
        self.save()
    }

    pub fn remove(&mut self, key: &str) -> Result<(), Status> {
        if self.snapshots.values().any(|other| other.parent == key) {
            return Err(Status::failed_precondition("cannot remove snapshot with child"));
        }
        let folder = self.folder(self.get(key)?);
        self.snapshots.remove(key);
        self.save()?;
        // A test may have deleted it.
        let _ = fs::remove_dir_all(folder);
        Ok(())
    }
}
