//! Compares the snapshots in batches, the newest first, so that a scan which is stopped has not
//! worked in vain. What a power cut damages is what was unpacked last.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use imgverify_engine::Result;

use super::{
    contents::{self, Contents},
    context::Context,
    files::Files,
    history::History,
    layers::{LayerQueue, Layers},
    rootfs::Filesystems,
    synced::Synced,
    trees::{self, Trees},
};
use crate::inventory::{Inventory, SnapshotId, Table};

/// A batch should take this long, or this part of the time so far if that is more. Short batches
/// lose less at a stop, and long ones keep more threads busy.
const BATCH_TIME: Duration = Duration::from_secs(1);
const PARTS_OF_RUN: u32 = 4;
/// The bytes of the smallest batch. Each batch may be this many times as large as the one before.
const SMALLEST_BATCH: u64 = 1 << 20;
const GROWTH: u64 = 4;
/// What is known of each file is held until its batch ends. So a batch has at most this many
/// snapshots, or this part of all if that is more.
const MOST_IN_BATCH: usize = 500;
const PARTS_OF_NODE: usize = 16;
/// With less than this many smallest batches left, a repair waits for the end of the scan.
const NEARLY_DONE: u64 = 4;

/// What is known before any layer is read.
pub(crate) struct Stage<'a> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) files: &'a Table<SnapshotId, Files>,
    pub(crate) history: &'a History,
    pub(crate) synced: &'a Synced,
    pub(crate) marks_hidden: bool,
}

/// The evidence on snapshots and blobs, as far as it has been gathered.
pub(crate) struct SoFar<'a> {
    pub(crate) history: &'a History,
    pub(crate) synced: &'a Synced,
    pub(crate) layers: &'a Layers,
    pub(crate) contents: &'a Table<SnapshotId, Contents>,
    pub(crate) marks_hidden: bool,
}

/// What the batches of one run have come to. A repair that mends as it goes keeps it between scans.
pub struct Batches {
    /// Whether a scan ends at the first batch that has damage.
    stops_at_damage: bool,
    started: Instant,
    /// The bytes that the next batch may have. It is zero before the first.
    budget: u64,
    /// The snapshots that scans which ended early have compared, by snapshotter and backend key.
    compared: HashSet<(String, Arc<str>)>,
}

impl Batches {
    /// For a scan that goes on to the end.
    pub fn to_the_end() -> Self {
        Self {
            stops_at_damage: false,
            started: Instant::now(),
            budget: 0,
            compared: HashSet::new(),
        }
    }

    /// For scans that each end at the next damage, unless they are nearly done.
    pub fn until_damage() -> Self {
        Self { stops_at_damage: true, ..Self::to_the_end() }
    }

    /// Whether any scan has ended early.
    pub fn were_interrupted(&self) -> bool {
        !self.compared.is_empty()
    }

    /// The snapshots that an earlier scan has dealt with.
    pub(crate) fn passed(&self, inventory: &Inventory) -> Vec<SnapshotId> {
        inventory
            .snapshots
            .ids()
            .filter(|id| self.compared.contains(&key(inventory, *id)))
            .collect()
    }

    /// Fills in `contents` for the snapshots whose layers the cache or the node has, and calls
    /// `record` after each batch. Says whether the scan is to end here.
    pub(crate) fn compare(
        &mut self,
        stage: &Stage<'_>,
        queue: &mut LayerQueue<'_>,
        trees: &mut Trees,
        contents: &mut Table<SnapshotId, Contents>,
        record: &dyn Fn(&SoFar<'_>),
    ) -> Result<bool> {
        let Stage { context, files, history, synced, marks_hidden } = *stage;
        let Context { inventory, run, .. } = *context;
        // The owners of a stopped rootless store can only be judged from all its layers together.
        let Some(idmap) = trees::known_idmap(context) else { return Ok(false) };
        if inventory.scope.quick {
            return Ok(false);
        }
        let mut order = newest_first(inventory, queue.layers());
        order.retain(|id| !history.skipped.snapshots.contains(id) && files[*id].folder().is_some());
        let hashed = order.iter().map(|id| contents::bytes_to_hash(inventory, queue.layers(), *id));
        run.forecast(hashed.fold(queue.unread_bytes(), u64::saturating_add));

        let mut rest = &order[..];
        let mut left = weight(inventory, &order);
        let mut compared = Vec::new();
        while !rest.is_empty() {
            let began = Instant::now();
            let (batch, later) = rest.split_at(self.next_size(context, rest));
            rest = later;
            let ready = read_layers(inventory, queue, batch)?;
            let (layers, bodies) = queue.parts();
            trees::add_snapshots(trees, inventory, files, layers, &idmap, &ready);
            let filesystems = Filesystems { inventory, files, layers, trees, idmap: &idmap };
            contents::compare(context, &filesystems, bodies, marks_hidden, &ready, contents)?;
            record(&SoFar { history, synced, layers, contents, marks_hidden });
            self.adjust(weight(inventory, batch), began.elapsed());

            left = left.saturating_sub(weight(inventory, &ready));
            compared.extend_from_slice(&ready);
            if self.stops_at_damage
                && ready.iter().any(|id| contents[*id].has_fault())
                && left.max(queue.unread_bytes()) > NEARLY_DONE * smallest_batch(context)
            {
                self.compared.extend(compared.iter().map(|id| key(inventory, *id)));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// How many of `rest` the next batch has.
    fn next_size(&self, context: &Context<'_>, rest: &[SnapshotId]) -> usize {
        let most = MOST_IN_BATCH.max(context.inventory.snapshots.values().len() / PARTS_OF_NODE);
        let rest = &rest[..rest.len().min(most)];
        // Nothing would be left of a run that is stopped.
        if context.run.cache().is_none() && !self.stops_at_damage {
            return rest.len();
        }
        // The first batch is small, so that even the shortest run achieves something.
        let can_use_threads = self.budget > 0 && context.settings.limit_rate.is_none();
        let fewest = if can_use_threads { context.run.jobs } else { 1 };
        let budget = self.budget.max(smallest_batch(context));
        let mut bytes = 0u64;
        for (count, id) in rest.iter().enumerate() {
            bytes = bytes.saturating_add(weight(context.inventory, &[*id]));
            if count >= fewest && bytes > budget {
                return count;
            }
        }
        rest.len()
    }

    /// Sets the budget from a batch of `bytes` that `took` so long.
    fn adjust(&mut self, bytes: u64, took: Duration) {
        let wanted = BATCH_TIME.max(self.started.elapsed() / PARTS_OF_RUN);
        let in_that_time = bytes as f64 * wanted.div_duration_f64(took);
        self.budget = (in_that_time as u64).min(bytes.saturating_mul(GROWTH)).max(1);
    }
}

fn smallest_batch(context: &Context<'_>) -> u64 {
    context.settings.limit_rate.map_or(SMALLEST_BATCH, |rate| SMALLEST_BATCH.min(rate.get() / 4))
}

fn key(inventory: &Inventory, id: SnapshotId) -> (String, Arc<str>) {
    (inventory.snapshotter_of(id).name.clone(), inventory.snapshots[id].record.backend_key.clone())
}

/// About how many bytes it takes to check these snapshots and their blobs.
fn weight(inventory: &Inventory, ids: &[SnapshotId]) -> u64 {
    let mut bytes = 0u64;
    for snapshot in ids.iter().map(|id| &inventory.snapshots[*id]) {
        bytes = bytes.saturating_add(snapshot.backend.as_ref().map_or(0, |record| record.bytes));
        bytes = bytes.saturating_add(snapshot.blob.map_or(0, |blob| blob.size));
    }
    bytes
}

/// A snapshot needs the file lists of the layers below it. Those that the cache lacks must be read
/// anyway, so their snapshots come before it.
fn newest_first(inventory: &Inventory, layers: &Layers) -> Vec<SnapshotId> {
    let mut newest: Vec<_> = inventory.snapshots.iter().collect();
    // A snapshotter numbers its snapshots as it makes them, whatever the clock says.
    newest.sort_by_key(|(_, snapshot)| {
        (snapshot.snapshotter, Reverse(snapshot.backend.as_ref().map(|record| record.id)))
    });
    let (mut order, mut placed) = (Vec::new(), HashSet::new());
    for (id, _) in newest {
        let mut chain: Vec<_> = inventory.ancestry(id).collect();
        chain.retain(|own| {
            *own == id || !layers.good.contains_key(&inventory.snapshots[*own].diff_id)
        });
        order.extend(chain.into_iter().rev().filter(|own| placed.insert(*own)));
    }
    order
}

/// Reads the node's blobs that `batch` needs, and returns its snapshots that then have all their
/// layers. The others wait for the end, so that a layer source is asked only once.
fn read_layers(
    inventory: &Inventory,
    queue: &mut LayerQueue<'_>,
    batch: &[SnapshotId],
) -> Result<Vec<SnapshotId>> {
    let lacking = |layers: &Layers, id| {
        let mut chain = inventory.diff_ids(id);
        chain.retain(|diff_id| !layers.good.contains_key(diff_id));
        chain
    };
    let mut diff_ids = BTreeSet::new();
    for id in batch {
        diff_ids.insert(inventory.snapshots[*id].diff_id);
        diff_ids.extend(lacking(queue.layers(), *id));
    }
    queue.read_blobs_of(&diff_ids)?;
    Ok(batch.iter().copied().filter(|id| lacking(queue.layers(), *id).is_empty()).collect())
}
