//! Infers a store's databases from all that is left of it.
//!
//! meta.db is changed as a tree of buckets, so that what is not understood is carried over.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::{self, BufWriter},
    path::PathBuf,
};

use imgverify_engine::{Digest, Result, Run, source::Received};

use super::{
    blobs, containers, cri,
    diagnose::Diagnosis,
    documents::Documents,
    images::{self, Images},
    layers::{self, Lists},
    schema::{self, Name, VERSIONS},
    snapshots::{self, Chains, Claim, Snapshots},
    store::{Backend, Store},
    sweep,
};
use crate::{
    containerd::{
        Containerd,
        bolt::{self, Bucket},
        content,
        docker::NAMESPACE as DOCKER_NAMESPACE,
        layout::DOCKER,
        tasks,
    },
    evidence::blobs::{BlobCopy, Blobs},
    inventory::{
        inferred::{Losses, Refusal},
        records::CRI_NAMESPACE,
    },
    settings::Settings,
};

/// The databases that a store should have.
pub struct Rebuilt {
    pub meta: NewDatabase,
    pub backends: Vec<NewDatabase>,
    /// The directories and blobs that get no record, so that containerd would delete them.
    pub unrecorded: Vec<PathBuf>,
    /// Whether an image needs one of those blobs, which has wrong bytes.
    pub has_wrong_blobs: bool,
    pub losses: Losses,
    /// Present if these databases must not be written.
    pub refusal: Option<Refusal>,
}

pub struct NewDatabase {
    pub path: PathBuf,
    pub(super) root: Bucket,
    /// It goes on from here, so that it is never taken for older than the cache's record.
    transaction: u64,
}

/// Whether a blob is hashed before it gets a record. containerd never reads one that has a record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hashing {
    Now,
    /// The records are only for a scan, which hashes every blob itself.
    Later,
}

impl Rebuilt {
    /// meta.db is the last.
    pub fn databases(&self) -> impl Iterator<Item = &NewDatabase> {
        self.backends.iter().chain([&self.meta])
    }
}

impl NewDatabase {
    /// `file` must be empty.
    pub fn write(&self, file: &mut File) -> io::Result<()> {
        bolt::write(&self.root, self.transaction, BufWriter::with_capacity(1 << 20, file))
    }
}

pub(super) fn infer(
    store: &Store,
    diagnosis: &Diagnosis,
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    hashing: Hashing,
) -> Result<Rebuilt> {
    let bolt::Salvaged { mut root, strays } = store.meta.salvage()?;
    let is_top_lost = root.may_lack_keys(&["v1"]);
    let v1 = root.bucket_mut("v1");
    v1.has_lost_page = is_top_lost;
    if v1.bytes("version").is_empty() {
        v1.put_signed("version", VERSIONS[0]);
    }
    let mut inference = Inference {
        store,
        diagnosis,
        containerd,
        documents: &Documents::read(&store.root, &store.blobs),
        trusts_meta: diagnosis.trusts(&store.meta.path),
        is_meta_older: diagnosis.is_older(&store.meta.path),
        lists: Lists {
            store,
            blobs: Blobs { root: &store.root, sources: &settings.against, run },
            may_read: !settings.quick,
            image_names: HashMap::new(),
            known: HashMap::new(),
            sound_blobs: BTreeSet::new(),
        },
        losses: Losses::default(),
    };

    let claims = inference.claims()?;
    inference.restore_images(v1, &strays, &claims);
    let chains = inference.chains(v1);
    let mut tables = Vec::new();
    for (backend, claims) in claims {
        tables.push(inference.restore_snapshots(v1, backend, &claims, &chains)?);
    }
    if !inference.trusts_meta {
        for namespace in v1.buckets.values_mut() {
            namespace.has_lost_page |= is_top_lost;
        }
    }
    inference.losses.containers = containers::restore(v1, &strays);
    inference.drop_what_cri_cannot_load(&mut root);
    let v1 = root.bucket_mut("v1");
    let has_wrong_blobs = inference.restore_blobs(v1, hashing)?;
    if !inference.trusts_meta {
        v1.buckets.values_mut().for_each(sweep::sweep);
    }

    let (mut backends, mut unrecorded) = (Vec::new(), unrecorded_blobs(store, v1));
    for table in &mut tables {
        let database = &table.backend.database;
        let (path, transaction) = (database.path.clone(), database.transaction);
        backends.push(NewDatabase { path, root: table.finish(v1), transaction });
        unrecorded.extend(table.free.iter().map(|id| table.backend.directory(*id)));
    }
    inference.losses.running = containers::running_with_no_record(v1, containerd);
    let refusal = inference.refusal(v1, &tables, &chains);
    root.accept_losses();
    let last_scan = store.backup.as_ref().map_or(0, |backup| backup.transaction);
    let transaction = store.meta.transaction.max(last_scan);
    let meta = NewDatabase { path: store.meta.path.clone(), root, transaction };
    Ok(Rebuilt { meta, backends, unrecorded, has_wrong_blobs, losses: inference.losses, refusal })
}

struct Inference<'a> {
    store: &'a Store,
    diagnosis: &'a Diagnosis,
    containerd: &'a Containerd,
    documents: &'a Documents,
    trusts_meta: bool,
    is_meta_older: bool,
    lists: Lists<'a>,
    losses: Losses,
}

/// What says which directory is which snapshot, the surest first: the snapshotter's database,
/// the cache, and stray leaves of that database.
type Claims = [Vec<Claim>; 3];

impl<'a> Inference<'a> {
    fn claims(&self) -> Result<Vec<(&'a Backend, Claims)>> {
        let mut all = Vec::new();
        for backend in self.store.backends.iter().filter(|backend| backend.can_be_rebuilt()) {
            let (reached, strays) = snapshots::claims_in(&backend.database.salvage()?);
            let mut cached = Vec::new();
            if let Some(backup) = &self.store.backup
                && !self.diagnosis.trusts(&backend.database.path)
            {
                cached = backup.snapshots(backend);
            }
            all.push((backend, [reached, cached, strays]));
        }
        Ok(all)
    }

    fn restore_images(
        &mut self,
        v1: &mut Bucket,
        strays: &[bolt::StrayLeaf],
        claims: &[(&Backend, Claims)],
    ) {
        if self.trusts_meta {
            return;
        }
        let keys = claims.iter().flat_map(|(_, claims)| claims.iter().flatten());
        let is_docker = self.containerd.layout.is_some_and(|layout| layout.name == DOCKER.name);
        let images = Images {
            store: self.store,
            documents: self.documents,
            is_older: self.is_meta_older,
            unpacked_in: images::unpacked_in(keys.map(|(key, _)| key.as_str())),
            usual_namespace: if is_docker { DOCKER_NAMESPACE } else { CRI_NAMESPACE },
        };
        let names = images.restore(v1, strays);
        (self.losses.named_by_id, self.losses.names) = (names.by_id, names.lost);
    }

    fn chains(&mut self, v1: &Bucket) -> Chains {
        let mut chains = Chains::new();
        for (namespace, bucket) in v1.children() {
            for (name, image) in bucket.bucket("images").children() {
                for manifest in self.documents.manifests_below(schema::target(image)) {
                    for layer in &manifest.layers {
                        chains.entry(Name::new(&namespace, layer.chain_id)).or_insert(*layer);
                        self.lists
                            .image_names
                            .entry(layer.chain_id)
                            .or_default()
                            .push(name.clone());
                    }
                }
            }
        }
        chains
    }

    fn restore_snapshots(
        &mut self,
        v1: &mut Bucket,
        backend: &'a Backend,
        claims: &Claims,
        chains: &Chains,
    ) -> Result<Snapshots<'a>> {
        let trusts_backend = self.diagnosis.trusts(&backend.database.path);
        let mut table = Snapshots::new(backend, v1);
        for claims in claims {
            table.take(claims, self.trusts_meta);
        }
        if !trusts_backend {
            let unlisted = layers::place(
                &mut table,
                chains,
                !self.trusts_meta,
                &mut self.lists,
                self.containerd,
            )?;
            self.losses.unlisted_layers.extend(unlisted);
            table.place_by_birth();
        }
        table.prune(chains, self.is_meta_older && trusts_backend);
        table.write_meta(v1, jiff::Timestamp::now().as_nanosecond());
        Ok(table)
    }

    fn drop_what_cri_cannot_load(&mut self, root: &mut Bucket) {
        let running = tasks::with_live_bundles(self.containerd, CRI_NAMESPACE);
        for (id, record) in cri::drop_unloadable(root, &self.containerd.root, &running) {
            // With no record its directory goes to the quarantine, where the collector would delete it.
            if let Some((snapshotter, key)) = schema::own_snapshot(&record)
                && self
                    .store
                    .backends
                    .iter()
                    .any(|own| own.name() == snapshotter && own.can_be_rebuilt())
            {
                let snapshots =
                    root.bucket_mut("v1").bucket_mut(CRI_NAMESPACE).bucket_mut("snapshots");
                let records = &mut snapshots.bucket_mut(&snapshotter).buckets;
                if !records.values().any(|child| child.text("parent") == key) {
                    records.remove(key.as_bytes());
                }
            }
            self.losses.containers.push(id);
        }
    }

    /// Says whether a blob got no record because its bytes are wrong.
    fn restore_blobs(&mut self, v1: &mut Bucket, hashing: Hashing) -> Result<bool> {
        let mut has_wrong_blobs = false;
        let rebuilt = self.store.backends.iter().filter(|backend| backend.can_be_rebuilt());
        let snapshotters: Vec<_> = rebuilt.map(Backend::name).collect();
        for namespace in v1.buckets.values_mut() {
            blobs::drop_unusable(namespace, self.store, self.is_meta_older);
            let mut new = blobs::unrecorded(namespace, self.store, self.documents);
            if hashing == Hashing::Now {
                self.hash(&new)?;
                has_wrong_blobs |= !new.is_subset(&self.lists.sound_blobs);
                new.retain(|digest| self.lists.sound_blobs.contains(digest));
            }
            blobs::record(namespace, &new, self.store, self.documents);
            blobs::label_unpacked(namespace, &snapshotters, self.documents);
        }
        Ok(has_wrong_blobs)
    }

    /// Adds those of `digests` that hash right to the sound blobs.
    fn hash(&mut self, digests: &BTreeSet<Digest>) -> Result<()> {
        let (mut unread, mut copies) = (Vec::new(), Vec::new());
        for digest in digests.difference(&self.lists.sound_blobs).copied() {
            if let Ok((_, size)) = content::open(&self.store.root, digest) {
                unread.push(digest);
                copies.push(BlobCopy::Node { digest, size });
            }
        }
        let read = self.lists.blobs.read_each(&copies, |position, pass, bytes| {
            Ok(match pass.hash(bytes)? {
                Ok((digest, _)) if digest == unread[position] => Received::Accepted(digest),
                Ok(_) => Received::Wrong,
                Err(error) => Received::Broken(error),
            })
        })?;
        self.lists.sound_blobs.extend(read.into_iter().flatten());
        Ok(())
    }

    fn refusal(&self, v1: &Bucket, tables: &[Snapshots<'_>], chains: &Chains) -> Option<Refusal> {
        let version = v1.signed("version");
        if !VERSIONS.contains(&version) {
            return Some(Refusal::Schema(version));
        }
        // Other snapshotters' records are carried over, which takes two sound databases.
        for backend in self.store.backends.iter().filter(|backend| !backend.can_be_rebuilt()) {
            if !self.trusts_meta || !self.diagnosis.trusts(&backend.database.path) {
                return Some(Refusal::Snapshotter(backend.name().into()));
            }
        }
        if let Some(name) = self.store.unfound.first()
            && !self.trusts_meta
        {
            return Some(Refusal::FolderNotFound(name.clone()));
        }
        let has_discarded = chains.values().any(|layer| !self.store.blobs.contains(&layer.blob));
        let may_be_on_disk =
            !self.losses.unlisted_layers.is_empty() || (tables.is_empty() && !self.trusts_meta);
        if has_discarded && may_be_on_disk && !tables.iter().any(Snapshots::has_any_layer) {
            return Some(Refusal::NoFileLists);
        }
        None
    }
}

fn unrecorded_blobs(store: &Store, v1: &Bucket) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for digest in &store.blobs {
        let key = digest.to_string();
        if v1.buckets.values().all(|namespace| schema::blob_records(namespace).get(&key).is_none())
        {
            paths.push(content::blob_path(&store.root, *digest));
        }
    }
    paths
}
