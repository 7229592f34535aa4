//! Protects each layer as it arrives: syncs its snapshot, and records it while its blob is at hand.
//!
//! Listening, syncing and recording have a thread each, so that none waits for another or for a scan.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    fmt,
    fs::File,
    io,
    num::NonZero,
    path::PathBuf,
    sync::mpsc::{self, Receiver, Sender, SyncSender},
    thread,
    time::{Duration, Instant},
};

use imgverify_core::{
    containerd::events::{self, HeldLayer, News},
    evidence::synced,
};
use imgverify_engine::{Options, Result, Run, cache::pending::Pending, layer::Pass, run::error};
use imgverify_repair::Node;
use rustix::process::{Resource, getrlimit};

use super::triggers::Trigger;

/// The longest that the first scan waits for the subscription.
const FIRST_ATTEMPT: Duration = Duration::from_secs(5);
/// How often a lost daemon is tried again at its socket.
const RECONNECT: Duration = Duration::from_millis(200);
/// How often it is searched for anew, which reads all of /proc. A rootless one's socket moves.
const SEARCH: Duration = Duration::from_secs(2);
/// The pause after a sync. It flushes other workloads too, so the commits of a burst share one.
const SYNC_PAUSE: Duration = Duration::from_millis(200);
/// The most layers that wait to be recorded.
const MOST_HELD: u64 = 2048;
/// Each of them takes three descriptors, and half of the limit is left for other uses.
const DESCRIPTORS_PER_LAYER: u64 = 6;
/// Further messages are dropped until the watch has published these.
const MOST_MESSAGES: usize = 16;

type Find = dyn Fn() -> Result<Node, String> + Send + Sync;
type Record = dyn Fn(File) -> Result<(), String> + Send + Sync;

/// How a [`Watch`](super::Watch) finds the daemon whose events it follows, and records its layers.
pub struct Follower {
    find: Box<Find>,
    record: Box<Record>,
}

impl Follower {
    /// `find` gives the node, again whenever its daemon is lost. `record` gets the open blob of
    /// each new layer, and passes it to [`Follower::record`], perhaps as a child's standard input.
    /// Their errors become messages.
    pub fn new<E: fmt::Display, F: fmt::Display>(
        find: impl Fn() -> Result<Node, E> + Send + Sync + 'static,
        record: impl Fn(File) -> Result<(), F> + Send + Sync + 'static,
    ) -> Self {
        Self {
            find: Box::new(move || find().map_err(|error| error.to_string())),
            record: Box::new(move |blob| record(blob).map_err(|error| error.to_string())),
        }
    }

    pub(super) fn in_process(node: &Node, options: &Options) -> Self {
        let rate = imgverify_repair::settings(node).limit_rate;
        let (node, options) = (node.clone(), options.clone());
        Self::new(
            move || Ok::<_, Infallible>(node.clone()),
            move |blob| Self::record(blob, &options, rate),
        )
    }

    /// Enters the layer in `blob` into the [cache](Options::cache), reading at most `rate` bytes a
    /// second. The entry is named after the diff ID that these bytes give, so no blob is trusted.
    ///
    /// # Errors
    /// If the blob cannot be read, or the cache cannot be written.
    pub fn record(blob: File, options: &Options, rate: Option<NonZero<u64>>) -> Result<()> {
        const BLOB: &str = "the layer's blob";
        let size = blob.metadata().map_err(error::reading(BLOB))?.len();
        // containerd has just read it. Whether it is right on the disk is for a look to say.
        let run = Run::on_node(options, false, rate);
        run.plan(size);
        let mut bytes = run.reading().stream(blob, size);
        Pass::new(&run, size).scan(&mut bytes, None)?.map_err(error::reading(BLOB))?;
        match run.cache().and_then(|cache| cache.failure()) {
            Some(failure) => Err(error::input("the cache", failure)),
            None => Ok(()),
        }
    }

    /// Starts the threads, and gives their messages. They end when `options` are cancelled.
    pub(super) fn start(self, options: &Options, trigger: &Trigger) -> Receiver<String> {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most_held = (descriptors / DESCRIPTORS_PER_LAYER).min(MOST_HELD) as usize;
        let (to_record, layers) = mpsc::sync_channel(most_held);
        let (to_sync, folders) = mpsc::channel();
        let (messages, published) = mpsc::sync_channel(MOST_MESSAGES);
        let (attempted, first_attempt) = mpsc::sync_channel(1);
        let log = Log(messages);
        let shared = Shared {
            options: options.clone(),
            trigger: trigger.clone(),
            to_sync,
            log: log.clone(),
        };

        let (Self { find, record }, recorder, syncer) = (self, shared.clone(), log.clone());
        let started = spawn(move || sync_in_bursts(&folders, &syncer))
            .and_then(|()| spawn(move || recorder.record_each(layers, &record)))
            .and_then(|()| spawn(move || shared.listen(&find, &to_record, &attempted)));
        match started {
            // The first scan must see what came before the subscription.
            Ok(()) => _ = first_attempt.recv_timeout(FIRST_ATTEMPT),
            Err(error) => log.cannot_follow(error),
        }
        published
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Follower").finish_non_exhaustive()
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop)
}

#[derive(Clone)]
struct Log(SyncSender<String>);

impl Log {
    fn say(&self, message: String) {
        let _ = self.0.try_send(message);
    }

    fn cannot_follow(&self, error: impl fmt::Display) {
        self.say(format!("not following containerd's events, so looks go by the timer: {error}"));
    }
}

/// A layer that waits to be recorded, with the mark that makes a scan wait for it.
type Waiting = (HeldLayer, Option<Pending>);

/// What the listener and the recorder both use.
#[derive(Clone)]
struct Shared {
    options: Options,
    trigger: Trigger,
    to_sync: Sender<Vec<PathBuf>>,
    log: Log,
}

impl Shared {
    /// Follows the daemon, and connects again whenever it is lost. `attempted` is told as soon as
    /// that has worked or failed.
    fn listen(&self, find: &Find, to_record: &SyncSender<Waiting>, attempted: &SyncSender<()>) {
        let mut known = None;
        let mut next_search = Instant::now();
        let mut was_lost = false;
        while !self.options.is_cancelled() {
            let mut failure = None;
            if Instant::now() >= next_search {
                match find() {
                    Ok(node) => known = Some(node),
                    Err(error) => failure = Some(error),
                }
                next_search = Instant::now() + SEARCH;
            }
            if let Some(node) = &known {
                let tell = |news| {
                    self.act_on(news, &mut was_lost, to_record);
                    let _ = attempted.try_send(());
                };
                let settings = imgverify_repair::settings(node);
                match events::follow(settings, &self.options, tell, || self.trigger.take_move()) {
                    Ok(()) => (was_lost, next_search) = (true, Instant::now()),
                    Err(error) => failure = Some(error.to_string()),
                }
                self.trigger.set_following(false);
            }
            if !was_lost && let Some(error) = failure {
                self.log.cannot_follow(error);
                was_lost = true;
            }
            let _ = attempted.try_send(());
            thread::sleep(RECONNECT);
        }
    }

    fn act_on(&self, news: News, was_lost: &mut bool, to_record: &SyncSender<Waiting>) {
        match news {
            News::Connected(folders) => {
                let _ = self.to_sync.send(folders);
                self.trigger.set_following(true);
                if std::mem::take(was_lost) {
                    self.log.say("following containerd's events".into());
                    self.trigger.look();
                }
            }
            News::Committed { folders, layer } => {
                let _ = self.to_sync.send(folders);
                match layer {
                    Some(layer) => self.hold(layer, to_record),
                    None => self.trigger.look_once_quiet(),
                }
            }
            News::NewImage => self.trigger.look_once_quiet(),
            News::FailedStart => self.trigger.look(),
            News::Changed => self.trigger.note_change(),
        }
    }

    fn hold(&self, layer: HeldLayer, to_record: &SyncSender<Waiting>) {
        let diff_id = layer.diff_id;
        let pending = self.options.cache_folder().and_then(|cache| Pending::new(cache, diff_id));
        if to_record.try_send((layer, pending)).is_err() {
            self.log
                .say(format!("cannot record the layer {}: too many are waiting", diff_id.short()));
            self.trigger.look_once_quiet();
        }
    }

    fn record_each(&self, layers: Receiver<Waiting>, record: &Record) {
        for (HeldLayer { diff_id, blob }, _pending) in layers {
            if self.options.is_cancelled() {
                return;
            }
            if let Err(error) = record(blob) {
                self.log.say(format!("cannot record the layer {}: {error}", diff_id.short()));
            }
            // The entry may be all that is left of the layer.
            let _ = self.to_sync.send(Vec::from_iter(self.options.cache_folder().map(Into::into)));
            self.trigger.look_once_quiet();
        }
    }
}

fn sync_in_bursts(requests: &Receiver<Vec<PathBuf>>, log: &Log) {
    while let Ok(first) = requests.recv() {
        let folders: BTreeSet<_> = first.into_iter().chain(requests.try_iter().flatten()).collect();
        for (folder, error) in synced::filesystems_of(&folders) {
            log.say(format!("cannot sync {}: {error}", folder.display()));
        }
        thread::sleep(SYNC_PAUSE);
    }
}
