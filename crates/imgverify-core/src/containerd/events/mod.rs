//! Follows a daemon's events, and says what they mean for a watch.
//!
//! It only listens: the daemon never waits for a subscriber. Events that were sent while nobody
//! was connected are lost.

mod starts;
mod unpacks;

use std::{
    collections::{BTreeSet, HashMap},
    ops::ControlFlow,
    path::PathBuf,
    time::{Duration, Instant},
};

use imgverify_engine::{Options, Result, run::error};

pub use self::unpacks::HeldLayer;
use self::{starts::Starts, unpacks::Unpacks};
use super::{Containerd, api::Event, discover::Target};
use crate::{settings::Settings, snapshotter};

/// How often the unpacks and starts that are under way are inspected, and a cancel is noticed.
const TICK: Duration = Duration::from_millis(100);
/// The most unpacks, and the most starts, that are tracked at once.
const MOST_TRACKED: usize = 256;

pub enum News {
    /// Events are arriving. The snapshots in these folders may have been committed unseen.
    Connected(Vec<PathBuf>),
    /// A snapshot was committed in one of `folders`. If it is a layer's, that comes with it.
    Committed { folders: Vec<PathBuf>, layer: Option<HeldLayer> },
    /// An image has come, or its name has moved.
    NewImage,
    /// A container did not start, or has ended as one on damaged files would.
    FailedStart,
    /// Something else has changed that a report shows.
    Changed,
}

/// Gives the news of the daemon to `tell`, which must not block. It returns when `options` are
/// cancelled or `is_done` holds, or with the reason why the daemon can no longer be followed.
pub fn follow(
    settings: &Settings,
    options: &Options,
    mut tell: impl FnMut(News),
    is_done: impl Fn() -> bool,
) -> Result<()> {
    if let Target::Root(root) = &settings.location.target {
        return Err(error::input(root.display(), "this store is read with no daemon"));
    }
    let containerd = Containerd::open(&settings.location)?;
    let Some(daemon) = &containerd.daemon else { return Ok(()) };
    let mut listener = Listener {
        containerd: &containerd,
        settings,
        folders: HashMap::new(),
        unpacks: Unpacks::new(&containerd.root, options.has_cache() && !settings.quick),
        starts: Starts::new(&containerd.root),
    };
    let mut last_tick: Option<Instant> = None;
    daemon.subscribe(&settings.namespaces, TICK, |event| {
        // The daemon does not confirm a subscription. It holds by the first event or tick.
        if last_tick.is_none() {
            tell(News::Connected(listener.folders_of("")));
            listener.unpacks.read_manifests();
        }
        if let Some(event) = event {
            tell(listener.hear(event));
        }
        if last_tick.is_none_or(|last| last.elapsed() >= TICK) {
            let now = Instant::now();
            last_tick = Some(now);
            listener.unpacks.tick(now);
            if listener.starts.tick(now) {
                tell(News::FailedStart);
            }
        }
        if options.is_cancelled() || is_done() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    })
}

struct Listener<'a> {
    containerd: &'a Containerd,
    settings: &'a Settings,
    /// By name, the snapshotters whose folder has been found.
    folders: HashMap<String, PathBuf>,
    unpacks: Unpacks<'a>,
    starts: Starts<'a>,
}

impl Listener<'_> {
    fn hear(&mut self, event: Event) -> News {
        let now = Instant::now();
        match event {
            Event::SnapshotPrepared { key } => self.unpacks.prepared(key, now),
            Event::SnapshotRemoved { key } => self.unpacks.removed(&key),
            Event::SnapshotCommitted { key, name, snapshotter } => {
                let layer = self.unpacks.committed(&key, &name);
                return News::Committed { folders: self.folders_of(&snapshotter), layer };
            }
            Event::ImageNamed => return News::NewImage,
            Event::ImageDeleted => {}
            Event::Container { id, step } => {
                if self.starts.advance(id, step, now) {
                    return News::FailedStart;
                }
            }
        }
        News::Changed
    }

    /// Where the snapshotter `name` writes. containerd 1.6 gives no name, so then it is any of them.
    fn folders_of(&mut self, name: &str) -> Vec<PathBuf> {
        // A proxy's folder may be found only once it has been used.
        if !self.folders.contains_key(name) {
            let (choice, none) = (&self.settings.snapshotter, BTreeSet::new());
            // A scan reports what is wrong with the choice.
            let found = snapshotter::find_all(self.containerd, choice, &none, &Default::default());
            for snapshotter in found.unwrap_or_default() {
                self.folders.extend(snapshotter.root.map(|root| (snapshotter.name, root)));
            }
        }
        if let Some(folder) = self.folders.get(name) {
            return vec![folder.clone()];
        }
        let mut all = Vec::from_iter(self.folders.values().cloned());
        all.extend(self.settings.snapshotter.root.clone());
        all.push(self.containerd.root.clone());
        all
    }
}
