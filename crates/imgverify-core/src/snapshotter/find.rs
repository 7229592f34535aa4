//! Which snapshotters a node uses, and where each keeps its data.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use imgverify_engine::{Result, run::error};

use super::{format::Storage, kinds::Snapshotter};
use crate::{
    containerd::{Containerd, records::Keys},
    host::process::Process,
    inventory::records::{Backend, CRI_NAMESPACE, Records},
};

const PLUGIN: &str = "io.containerd.snapshotter.v1";
const FUSE_OVERLAYFS: &str = "fuse-overlayfs";

/// What the user said about snapshotters.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    pub name: Option<String>,
    pub root: Option<PathBuf>,
}

/// The snapshotters to check. The first is the one that a new container would use.
pub(crate) fn find(
    containerd: &Containerd,
    choice: &Choice,
    records: &Records,
    namespaces: &BTreeSet<String>,
) -> Result<Vec<Snapshotter>> {
    let names = names(containerd, choice, records, namespaces)?;
    let mut snapshotters = Vec::new();
    for name in &names {
        let mut snapshotter = locate(containerd, name, records)?;
        if let Some(given) = &choice.root
            && (names.len() == 1 || snapshotter.root.is_none())
        {
            if !given.join("snapshots").is_dir() {
                let database = given.join("metadata.db");
                database.metadata().map_err(error::reading(&database))?;
            }
            snapshotter.root = Some(given.clone());
        }
        if snapshotter.format.storage == Storage::Remote {
            snapshotter.root = None;
        }
        // With no daemon to ask: only the one that is built into k3s keeps its data in the root.
        if snapshotter.format.usually_proxy && containerd.daemon.is_none() {
            let root = snapshotter.root.as_ref();
            snapshotter.proxy |= root.is_some_and(|root| !root.starts_with(&containerd.root));
        }
        snapshotters.push(snapshotter);
    }
    Ok(snapshotters)
}

/// Every snapshotter that may hold snapshots, whichever the user chose. `used` have some by
/// containerd's records, and `last_seen` are the folders in which an earlier scan found them.
pub(crate) fn find_all(
    containerd: &Containerd,
    choice: &Choice,
    used: &BTreeSet<String>,
    last_seen: &BTreeMap<String, PathBuf>,
) -> Result<Vec<Snapshotter>> {
    let none = Records::default();
    let mut names = known_names(containerd, &none);
    names.extend(used.iter().cloned().chain(choice.name.clone()));
    names.extend(containerd.config.cri_snapshotter().map(String::from));
    // The only proxy that can be rebuilt. Rootless nerdctl keeps its folder beside the root.
    names.insert(FUSE_OVERLAYFS.into());

    let mut snapshotters = Vec::new();
    for name in &names {
        let mut snapshotter = locate(containerd, name, &none)?;
        let last_seen = last_seen.get(name).filter(|root| containerd.may_read(root));
        // The record may be of a disk that is mounted elsewhere now, and then its paths are not.
        if snapshotter.root.is_none() && snapshotter.format.usually_proxy {
            snapshotter.root = last_seen.filter(|root| root.is_dir()).cloned();
        }
        if snapshotter.format.storage == Storage::Remote {
            snapshotter.root = None;
        }
        snapshotters.push(snapshotter);
    }
    if let Some(given) = &choice.root {
        let is_unfound = |own: &Snapshotter| own.root.is_none() && used.contains(&own.name);
        let is_meant = |own: &Snapshotter| match &choice.name {
            Some(name) => own.name == *name,
            None if used.is_empty() => {
                given.to_string_lossy().contains("fuse") && own.name == FUSE_OVERLAYFS
            }
            None => used.contains(&own.name) && (used.len() == 1 || is_unfound(own)),
        };
        if !given.join("snapshots").is_dir() {
            let database = given.join("metadata.db");
            database.metadata().map_err(error::reading(&database))?;
        }
        if let Some(meant) = snapshotters.iter_mut().find(|own| is_meant(own)) {
            meant.root = Some(given.clone());
        }
    }
    for snapshotter in &mut snapshotters {
        if snapshotter.root.is_none() && used.contains(&snapshotter.name) {
            snapshotter.root =
                lost_folder(containerd, snapshotter, last_seen.get(&snapshotter.name));
        }
    }
    Ok(snapshotters)
}

/// Where a built-in snapshotter's folder was, if it is certain to be gone and not only elsewhere.
fn lost_folder(
    containerd: &Containerd,
    snapshotter: &Snapshotter,
    last_seen: Option<&PathBuf>,
) -> Option<PathBuf> {
    let name = format!("{PLUGIN}.{}", snapshotter.name);
    let usual = containerd.root.join(&name);
    let is_elsewhere = match last_seen {
        Some(root) => !root.ends_with(&name),
        None => snapshotter.format.usually_proxy,
    };
    let is_configured =
        snapshotter.proxy || containerd.config.snapshotter_root(&snapshotter.name).is_some();
    // A link that leads nowhere may only be waiting for its disk.
    let is_waiting = usual.is_symlink() && !usual.exists();
    if is_elsewhere || is_configured || is_waiting || !snapshotter.format.is_readable() {
        None
    } else {
        Some(usual)
    }
}

/// Adds the databases of `snapshotters` to `records`.
pub(crate) fn read_databases(records: &mut Records, snapshotters: &[Snapshotter]) -> Result<()> {
    for snapshotter in snapshotters {
        if let Some(root) = &snapshotter.root {
            let database = Backend::read(&root.join("metadata.db"), Keys::of(records))?;
            records.backends.insert(snapshotter.name.clone(), database);
        }
    }
    Ok(())
}

/// How many snapshots each snapshotter has in `namespaces`, for those that have any.
pub(crate) fn snapshot_counts<'a>(
    records: &'a Records,
    namespaces: &BTreeSet<String>,
) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for namespace in namespaces.iter().filter_map(|name| records.namespaces.get(name)) {
        for (name, snapshots) in &namespace.snapshots {
            if !snapshots.is_empty() {
                *counts.entry(name.as_str()).or_default() += snapshots.len();
            }
        }
    }
    counts
}

fn names<'a>(
    containerd: &'a Containerd,
    choice: &'a Choice,
    records: &'a Records,
    namespaces: &BTreeSet<String>,
) -> Result<Vec<&'a str>> {
    if let Some(chosen) = &choice.name {
        let known = known_names(containerd, records);
        if !known.contains(chosen) && choice.root.is_none() {
            let known = known.into_iter().collect();
            return Err(error::unknown("snapshotter", chosen.clone(), known));
        }
        return Ok(vec![chosen]);
    }
    let counts = snapshot_counts(records, namespaces);
    let mut names: Vec<&str> = counts.keys().copied().collect();
    names.sort_by_key(|name| Reverse(counts[name]));
    if namespaces.contains(CRI_NAMESPACE)
        && let Some(cri) = containerd.config.cri_snapshotter()
    {
        names.retain(|name| *name != cri);
        names.insert(0, cri);
    }
    if names.is_empty() {
        names.push("overlayfs");
    }
    Ok(names)
}

fn known_names(containerd: &Containerd, records: &Records) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for plugin in &containerd.about.plugins {
        if plugin.kind == PLUGIN {
            names.insert(plugin.id.clone());
        }
    }
    if containerd.daemon.is_none()
        && let Ok(entries) = containerd.root.read_dir()
    {
        let prefix = format!("{PLUGIN}.");
        for entry in entries.flatten() {
            if let Some(name) = entry.file_name().to_string_lossy().strip_prefix(&prefix) {
                names.insert(name.to_owned());
            }
        }
    }
    for namespace in records.namespaces.values() {
        names.extend(namespace.snapshots.keys().cloned());
    }
    names
}

/// Finds the process and the folder of the snapshotter `name`.
fn locate(containerd: &Containerd, name: &str, records: &Records) -> Result<Snapshotter> {
    let mut snapshotter = Snapshotter::named(name);
    let exported = containerd.about.export(PLUGIN, name, "address");
    match exported.or(containerd.config.proxy_address(name)) {
        Some(address) => {
            snapshotter.proxy = true;
            if snapshotter.format.storage != Storage::Remote {
                let address = Path::new(address.trim_start_matches("unix://"));
                snapshotter.process = proxy_process(containerd, name, address, records)?;
            }
        }
        None => snapshotter.process = containerd.process.clone(),
    }
    let candidates = candidate_roots(containerd, &snapshotter);
    let holding = |entry: &str| {
        candidates.iter().find(|root| root.join(entry).try_exists().unwrap_or(root.is_dir()))
    };
    snapshotter.root = holding("metadata.db").or_else(|| holding("snapshots")).cloned();
    Ok(snapshotter)
}

/// Where a snapshotter may keep its data, likeliest first.
fn candidate_roots(containerd: &Containerd, snapshotter: &Snapshotter) -> Vec<PathBuf> {
    let name = &snapshotter.name;
    let mut roots = Vec::new();
    if containerd.sees_host() {
        let exported = containerd.about.export(PLUGIN, name, "root");
        let stated = exported.or(containerd.config.snapshotter_root(name));
        let mut paths = Vec::from_iter(stated.map(PathBuf::from));
        if snapshotter.proxy
            && let Some(process) = &snapshotter.process
        {
            let databases = process.open_files().filter(|file| file.ends_with("metadata.db"));
            paths.extend(databases.map(|file| file.with_file_name("")));
            // Its files cannot be listed without ptrace rights, and upstream's plugin takes its
            // root as an argument.
            paths.extend(process.arguments().into_iter().skip(1).map(PathBuf::from));
        }
        for path in paths {
            roots.extend(containerd.reach(snapshotter.process.as_ref(), &path));
        }
    }
    roots.push(containerd.root.join(format!("{PLUGIN}.{name}")));
    // Rootless nerdctl and kind keep a proxy's data here.
    roots.push(containerd.root.with_file_name(format!("containerd-{name}")));
    roots.retain(|root| containerd.may_read(root));
    roots
}

fn proxy_process(
    containerd: &Containerd,
    name: &str,
    address: &Path,
    records: &Records,
) -> Result<Option<Process>> {
    let Some(daemon) = &containerd.daemon else { return Ok(None) };
    let any_snapshot = records.namespaces.iter().find_map(|(namespace, records)| {
        Some((namespace, records.snapshots.get(name)?.keys().next()?))
    });
    if let Some((namespace, key)) = any_snapshot {
        daemon.lacks_snapshot(namespace, name, key)?;
    }
    if let Some(socket) = containerd.reach(containerd.process.as_ref(), address)
        && let Some(process) = Process::serving(&socket)
    {
        return Ok(Some(process));
    }
    let names_address = |process: &Process| {
        process.arguments().iter().skip(1).any(|word| Path::new(word) == address)
    };
    Ok(Process::all(&containerd.host).find(names_address))
}
