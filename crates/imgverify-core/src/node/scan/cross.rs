//! Checks the two databases and the directories against each other, for all that no image accounts for.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fs::DirEntry,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use super::Scan;
use crate::{
    Code, Digest, Severity,
    node::{
        containerd::Containerd,
        containerd::{content, records::Records},
        disk,
        snapshot::usage,
        snapshotter::Snapshotter,
    },
    report::Draft,
    text,
};

const RECENT: Duration = Duration::from_secs(3600);
const WAIT: &str = "nothing, as a rule: containerd's next garbage collection removes them";
const DELETE: &str = "delete them if you need the space: this snapshotter never does";

/// Something that is in one place and not in another. A busy node has such states for a moment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stray {
    /// What it is, its fix, where it is, and when it was written, which tells it from a later one of the same name.
    Leftover(String, &'static str, PathBuf, Option<SystemTime>),
    /// The snapshotter, namespace, key and backend key of a snapshot that meta.db relies on in vain.
    Snapshot([String; 4]),
    /// A `snapshots` folder, and the ids in it that its database is going to give out again.
    Obstacles(PathBuf, BTreeSet<u64>),
    /// A namespace, and a blob that it has a record of.
    Blob(String, Digest),
}

fn leftover(what: String, fix: &'static str, path: PathBuf) -> Option<Stray> {
    let written = path.symlink_metadata().ok()?.modified().ok();
    Some(Stray::Leftover(what, fix, path, written))
}

impl Scan<'_> {
    pub(super) fn strays(&self, records: &Records) -> BTreeSet<Stray> {
        let mut strays = BTreeSet::new();
        if !self.settings.images.is_empty() || !records.health.is_whole() {
            return strays;
        }
        for snapshotter in &self.snapshotters {
            self.stray_snapshots(snapshotter, records, &mut strays);
        }
        let root = &self.containerd.root;
        let files: HashSet<_> = content::files(root).into_iter().collect();
        let recorded: HashSet<_> =
            records.namespaces.values().flat_map(|namespace| namespace.content.keys()).collect();
        let unrecorded = files.iter().filter(|digest| !recorded.contains(digest));
        strays.extend(unrecorded.filter_map(|digest| {
            leftover("blobs with no record".into(), WAIT, content::blob_path(root, *digest))
        }));

        // An image whose manifest cannot be read may need any blob of its namespace.
        let unknown = |name: &str| {
            self.instances.iter().any(|instance| {
                instance.namespace == name
                    && instance
                        .image
                        .documents
                        .iter()
                        .any(|blob| self.damaged_blobs.contains_key(&blob.digest))
                    && instance.image.config.is_none()
            })
        };
        let checked = records
            .namespaces
            .iter()
            .filter(|(name, _)| self.namespaces.contains(*name) && !unknown(name))
            .flat_map(|(name, namespace)| {
                namespace.content.keys().map(move |digest| (name, digest))
            });
        let absent = checked.filter(|(_, digest)| {
            !files.contains(digest) && !self.damaged_blobs.contains_key(digest)
        });
        strays.extend(
            absent
                .filter(|(_, digest)| {
                    content::blob_path(root, **digest).try_exists().is_ok_and(|exists| !exists)
                })
                .map(|(name, digest)| Stray::Blob(name.clone(), *digest)),
        );
        // On a live node these are downloads under way.
        let ingests = root
            .join(content::FOLDER)
            .join("ingest")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter(|_| self.containerd.daemon.is_none());
        strays.extend(
            ingests.filter_map(|entry| leftover("unfinished downloads".into(), WAIT, entry.path())),
        );
        strays
    }

    fn stray_snapshots(
        &self,
        snapshotter: &Snapshotter,
        records: &Records,
        strays: &mut BTreeSet<Stray>,
    ) {
        let name = &snapshotter.name;
        let (Some(database), Some(folder)) = (
            records.backends.get(name).filter(|database| database.health.is_whole()),
            snapshotter.snapshots(),
        ) else {
            return;
        };
        let examined: HashSet<_> =
            self.snapshots.iter().map(|snapshot| (&snapshot.namespace, snapshot.key())).collect();
        let mut used = HashSet::new();
        for (namespace, stored) in &records.namespaces {
            let own: HashSet<_> =
                stored.containers.iter().map(|container| &container.snapshot_key).collect();
            for (key, record) in stored.snapshots.get(name).into_iter().flatten() {
                used.insert(&record.backend_key);
                let top = database
                    .snapshots
                    .get(&record.backend_key)
                    .map(|backend| snapshotter.folder(backend));
                let lost = top.is_none_or(|top| {
                    top.is_some_and(|top| {
                        top.open(b"").is_err_and(|error| disk::is_absence(&error))
                    })
                });
                if lost
                    && self.namespaces.contains(namespace)
                    && !own.contains(key)
                    && !examined.contains(&(namespace, key.clone()))
                {
                    strays.insert(Stray::Snapshot(
                        [name, namespace, key, &record.backend_key].map(String::clone),
                    ));
                }
            }
        }
        // A removed container's snapshot waits for the next collection, and that is no news.
        let recent = |id: u64| {
            let written =
                folder.join(id.to_string()).symlink_metadata().and_then(|found| found.modified());
            written.is_ok_and(|written| written.elapsed().is_ok_and(|age| age < RECENT))
        };
        let unused = database.snapshots.iter().filter(|(key, backend)| {
            !used.contains(key) && (backend.committed || !recent(backend.id))
        });
        strays.extend(unused.filter_map(|(_, backend)| {
            leftover(
                format!("{name} snapshots that containerd does not know"),
                WAIT,
                folder.join(backend.id.to_string()),
            )
        }));

        let ids: HashSet<_> = database.snapshots.values().map(|backend| backend.id).collect();
        let entries: Vec<_> = folder.read_dir().into_iter().flatten().flatten().collect();
        let id = |entry: &DirEntry| entry.file_name().to_str()?.parse::<u64>().ok();
        let mut ahead: BTreeSet<_> =
            entries.iter().filter_map(id).filter(|id| *id > database.last_id).collect();
        // Those that are further off block nothing yet, unless the database is new.
        if database.last_id > 0 && !ahead.contains(&database.last_id.saturating_add(1)) {
            ahead.clear();
        }
        let fix = if snapshotter.format.collects_unrecorded { WAIT } else { DELETE };
        for entry in &entries {
            // A running snapshotter fills a new directory under another name before it numbers it.
            if id(entry).map_or(
                self.containerd.daemon.is_none()
                    || !entry.file_name().as_encoded_bytes().starts_with(b"new-"),
                |id| !ids.contains(&id) && !ahead.contains(&id),
            ) {
                strays.extend(leftover(
                    format!("{name} directories with no record"),
                    fix,
                    entry.path(),
                ));
            }
        }
        strays.extend((!ahead.is_empty()).then_some(Stray::Obstacles(folder, ahead)));
    }
}

/// A snapshotter that cannot take the next id tries that same id again every time.
fn obstacles(folder: &Path, ids: &BTreeSet<u64>) -> Draft {
    let (shown, ids) = (folder.display(), Vec::from_iter(ids.iter().map(u64::to_string)));
    Draft::new(Code::Leftover, "directories with no record stand where new snapshots must go")
        .severity(Severity::Error)
        .location(&shown)
        .found(text::some_of(&ids, 10))
        .cause("metadata.db was lost, or is older than its folder")
        .symptom("failed to rename: file exists")
        .fix(format!(
            r#"(cd {} && mv {} "$(mktemp -d ../unrecorded.XXXXXX)")"#,
            text::shell(&shown),
            ids.join(" ")
        ))
}

pub(super) fn drafts(containerd: &Containerd, strays: &BTreeSet<Stray>) -> Vec<Draft> {
    let (mut drafts, mut leftovers) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for stray in strays {
        match stray {
            Stray::Leftover(what, fix, path, _) => leftovers.entry((what, *fix)).or_default().push(path),
            Stray::Snapshot([snapshotter, namespace, key, _]) => drafts.push(
                Draft::new(Code::SnapshotMissing, format!("the {snapshotter} snapshot {key} has lost its directory or its record"))
                    .cause("no image that was checked has it, but containerd would use it for the next one that has its layer")
                    .fix(format!("{} snapshots --snapshotter {} rm {}", containerd.ctr().namespace(namespace), text::shell(snapshotter), text::shell(key))),
            ),
            Stray::Obstacles(folder, ids) => drafts.push(obstacles(folder, ids)),
            Stray::Blob(namespace, digest) => drafts.push(
                Draft::new(Code::BlobMissing, format!("blob {} has a record and no file", digest.short()))
                    .severity(Severity::Warning)
                    .blob(*digest)
                    .cause("no image that was checked needs it, but a pull would not fetch it again")
                    .fix(format!("{} content rm {digest}", containerd.ctr().namespace(namespace))),
            ),
        }
    }
    for ((what, fix), paths) in leftovers {
        let bytes = paths
            .iter()
            .filter_map(|path| usage::measure(path).ok())
            .map(|usage| usage.bytes)
            .sum();
        let draft = Draft::new(
            Code::Leftover,
            format!("{what}: {}, which take {}", paths.len(), text::size(bytes)),
        );
        let draft = draft
            .location(text::some_of(paths.iter().map(|path| path.display()), 3))
            .found(text::count(bytes, "byte"));
        drafts.push(draft.fix(fix));
    }
    drafts
}
