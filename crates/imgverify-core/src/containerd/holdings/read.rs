//! Finds the owner of each file in a store, as containerd's collector would.

use std::{
    collections::{HashMap, HashSet},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use imgverify_engine::{
    Digest, Result, Run,
    fs::{disk::Folder, files::Files, path},
};
use jiff::Timestamp;

use super::{Download, Holding, Item, Lease, Owner, QUARANTINE, size::Sizer};
use crate::{
    checks::databases::read::STAGING_FOLDER,
    containerd::{
        Containerd,
        bolt::Bucket,
        content, docker,
        gc::{self, Resource},
        rebuild::{Survey, schema},
        records,
    },
    settings::Settings,
    snapshotter::Snapshotter,
};

/// A download that has had no writer for this long is given up. The kubelet tries a pull again
/// within five minutes.
pub const IDLE: Duration = Duration::from_secs(3600);
/// How the names begin of what the commands in imgverify's advice make, also in earlier releases.
const SET_ASIDE: [&str; 5] = [QUARANTINE, "kept.", "unrecorded.", "damaged.", "saved-"];

/// Everything in the store that `survey` has read, in all namespaces.
pub fn read(
    containerd: &Containerd,
    survey: &Survey,
    settings: &Settings,
    run: &Run,
) -> Result<Vec<Holding>> {
    let mut owners = Owners::of(survey.meta(), Timestamp::now());
    let content = containerd.root.join(content::FOLDER);
    let mut homes = vec![containerd.root.clone(), content.clone()];
    let mut found = Vec::new();
    for (snapshotter, database) in survey.backends() {
        homes.extend(snapshotter.root.clone());
        found.extend(directories(snapshotter, database, &owners));
    }
    // A large store has many thousands of them.
    owners.snapshots = HashMap::new();
    for digest in content::files(&containerd.root) {
        let owner = owners.blobs.get(&digest.to_string()).cloned().unwrap_or(Owner::Unrecorded);
        found.push(holding(
            content::blob_path(&containerd.root, digest),
            Item::Blob(digest),
            owner,
        ));
    }
    found.extend(ingests(containerd, &content.join("ingest"), &owners));
    found.extend(foreign(&homes, settings));
    drop(owners);

    // Removing a file frees nothing while something that stays has a link to it.
    found.sort_by_key(|holding| (holding.is_waste(), holding.owner == Owner::SetAside));
    let mut sizer = Sizer::default();
    for holding in found.iter_mut().filter(|holding| holding.bytes == 0) {
        run.proceed()?;
        holding.bytes = sizer.measure(&holding.path);
    }
    Ok(found)
}

/// One that is yet to be measured.
fn holding(path: PathBuf, item: Item, owner: Owner) -> Holding {
    Holding { path, item, owner, bytes: 0 }
}

/// The owner of each record in meta.db.
#[derive(Default)]
struct Owners {
    /// By digest. All namespaces share the files.
    blobs: HashMap<String, Owner>,
    /// By snapshotter and backend key.
    snapshots: HashMap<(String, String), Owner>,
    /// By the name of the ingest's folder, each with its namespace and its ref.
    ingests: HashMap<String, (Owner, String, String)>,
}

impl Owners {
    fn of(meta: &Bucket, now: Timestamp) -> Self {
        let mut owners = Self::default();
        for (name, namespace) in meta.bucket("v1").children() {
            let mut leases = Vec::new();
            for (id, lease) in namespace.bucket("leases").children() {
                leases.push((owner_of_lease(&name, namespace, id, lease, now), lease));
            }
            leases.sort_by(|(one, _), (other, _)| one.cmp(other));
            owners.add_ingests(&name, namespace, &leases, now);

            let mut roots = vec![
                (Owner::Image, gc::roots_in(namespace, &["images"])),
                (Owner::Container, gc::roots_in(namespace, &["containers", "sandboxes"])),
                (Owner::Label, gc::self_held(namespace)),
            ];
            roots.extend(leases.into_iter().map(|(owner, lease)| (owner, gc::leased(lease))));
            roots.sort_by(|(one, _), (other, _)| one.cmp(other));
            let mut held = HashSet::new();
            for (owner, roots) in roots {
                gc::reach(namespace, roots, &mut held, |own| owners.add(namespace, own, &owner));
            }
            for resource in all_records(namespace).filter(|own| !held.contains(own)) {
                owners.add(namespace, resource, &Owner::Unreferenced);
            }
        }
        owners
    }

    fn add(&mut self, namespace: &Bucket, resource: Resource, owner: &Owner) {
        match resource {
            Resource::Blob(digest) if schema::blob_records(namespace).get(&digest).is_some() => {
                self.add_blob(digest, owner);
            }
            Resource::Blob(_) => {}
            Resource::Snapshot(snapshotter, key) => {
                let record = namespace.bucket("snapshots").bucket(&snapshotter).bucket(&key);
                self.snapshots.insert((snapshotter, record.text("name")), owner.clone());
            }
        }
    }

    /// Of the owners that a blob has in several namespaces, the one that lasts longest counts.
    fn add_blob(&mut self, digest: String, owner: &Owner) {
        if self.blobs.get(&digest).is_none_or(|known| owner < known) {
            self.blobs.insert(digest, owner.clone());
        }
    }

    fn add_ingests(
        &mut self,
        name: &str,
        namespace: &Bucket,
        leases: &[(Owner, &Bucket)],
        now: Timestamp,
    ) {
        for (own_ref, record) in namespace.bucket("content").bucket("ingests").children() {
            let holds =
                |lease: &Bucket| lease.bucket("ingests").values.get(own_ref.as_bytes()).is_some();
            let owner = match leases.iter().find(|(_, lease)| holds(lease)) {
                _ if record.time("expireat") > now.as_nanosecond() => Owner::Client,
                Some((owner, _)) => owner.clone(),
                None => Owner::Unreferenced,
            };
            // A download of a blob that is in place takes that file over when it is committed.
            self.add_blob(record.text("expected"), &owner);
            let folder = Digest::of(record.bytes("ref")).hex();
            self.ingests.insert(folder, (owner, name.into(), own_ref));
        }
    }
}

/// CRI has a lease for each sandbox, and Docker for each container, also for a stopped one.
fn owner_of_lease(
    name: &str,
    namespace: &Bucket,
    id: String,
    lease: &Bucket,
    now: Timestamp,
) -> Owner {
    let expiry = gc::expiry(lease);
    let has_record = |kind: &&str| namespace.bucket(kind).get(&id).is_some();
    let is_of_container =
        ["containers", "sandboxes"].iter().any(has_record) || docker::container_of(&id).is_some();
    let lease = Lease { namespace: name.into(), id, expiry }.into();
    match expiry {
        Some(expiry) if expiry < now => Owner::ExpiredLease(lease),
        _ if is_of_container => Owner::Container,
        _ => Owner::Lease(lease),
    }
}

fn all_records(namespace: &Bucket) -> impl Iterator<Item = Resource> {
    let blobs = schema::blob_records(namespace).children().map(|(own, _)| Resource::Blob(own));
    let snapshots = namespace.bucket("snapshots").children().flat_map(|(snapshotter, keys)| {
        keys.children().map(move |(key, _)| Resource::Snapshot(snapshotter.clone(), key))
    });
    blobs.chain(snapshots)
}

fn directories(snapshotter: &Snapshotter, database: &Bucket, owners: &Owners) -> Vec<Holding> {
    let Some(folder) = snapshotter.snapshots() else { return Vec::new() };
    let item = Item::Directory {
        snapshotter: snapshotter.name.clone(),
        collects_unrecorded: snapshotter.format.collects_unrecorded,
    };
    let mut found = Vec::new();
    for (key, record) in schema::backend_records(database).children() {
        let Some(record) = records::backend_record(record) else { continue };
        let Some(Folder::Below(parent, below)) = snapshotter.folder(&record) else { continue };
        let name = path::names(&below).next().unwrap_or_default();
        let owner = owners.snapshots.get(&(snapshotter.name.clone(), key));
        found.push(Holding {
            path: parent.join(OsStr::from_bytes(name)),
            item: item.clone(),
            owner: owner.cloned().unwrap_or(Owner::Unreferenced),
            // containerd has measured a committed one.
            bytes: if record.committed { record.bytes } else { 0 },
        });
    }
    found.sort_by(|one, other| one.path.cmp(&other.path));
    let mut unrecorded = Files::default().list(&folder);
    unrecorded.retain(|path| found.binary_search_by(|own| own.path.cmp(path)).is_err());
    for path in unrecorded {
        // A snapshotter may have a filesystem of its own.
        if !path.ends_with("lost+found") {
            found.push(holding(path, item.clone(), Owner::Unrecorded));
        }
    }
    found
}

fn ingests(containerd: &Containerd, folder: &Path, owners: &Owners) -> Vec<Holding> {
    let paths = Files::default().list(folder);
    if paths.is_empty() {
        return Vec::new();
    }
    let open: Vec<_> = containerd.process.iter().flat_map(|own| own.open_files()).collect();
    let sees_writers = containerd.daemon.is_none() || !open.is_empty();
    let mut found = Vec::new();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_open = open.iter().any(|file| file.ends_with(Path::new(&name).join("data")));
        let data = path.join("data").symlink_metadata().ok();
        let idle = data.as_ref().and_then(|data| data.modified().ok()?.elapsed().ok());
        let is_abandoned = sees_writers && !is_open && idle.is_some_and(|idle| idle > IDLE);
        let owner = match owners.ingests.get(&name).cloned() {
            Some((Owner::Lease(_) | Owner::Client, namespace, name)) if is_abandoned => {
                Owner::Abandoned(Download { namespace, name }.into())
            }
            Some((owner, ..)) => owner,
            // It has begun since meta.db was read.
            None if is_open => Owner::Client,
            None => Owner::Unrecorded,
        };
        let size = data.map_or(0, |data| data.len());
        found.push(holding(path, Item::Ingest { size, is_open }, owner));
    }
    found
}

/// What imgverify, or a user on its advice, has put in the folders `homes`.
fn foreign(homes: &[PathBuf], settings: &Settings) -> Vec<Holding> {
    let mut found = Vec::new();
    for path in homes.iter().flat_map(|home| Files::default().list(home)) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name == STAGING_FOLDER {
            found.push(holding(path, Item::Foreign, Owner::Staging));
        } else if SET_ASIDE.iter().any(|start| name.starts_with(start)) {
            found.push(holding(path, Item::Foreign, Owner::SetAside));
        }
    }
    if let Some(Ok(chosen)) = settings.quarantine.as_ref().map(std::path::absolute)
        && chosen.exists()
        && !found.iter().any(|holding| chosen.starts_with(&holding.path))
    {
        found.push(holding(chosen, Item::Foreign, Owner::SetAside));
    }
    found
}
