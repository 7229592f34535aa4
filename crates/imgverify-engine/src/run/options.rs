//! What every kind of run can be told.

use std::{
    collections::HashSet,
    env, fmt, fs,
    num::NonZero,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{
    Code, Digest, Error, ImageList, Limit, Platform, Result,
    cache::Cache,
    fs::reading::{RateLimit, Reading},
    run::{error, limit},
};

/// The longest that a rate limit sleeps before it looks whether the run was cancelled.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// Settings that archives and nodes share. The default checks everything, for this machine.
#[derive(Clone, Default)]
pub struct Options {
    jobs: Option<usize>,
    platforms: Vec<Platform>,
    expected: Vec<String>,
    allowed: Vec<(Code, Option<String>)>,
    denied: Vec<Code>,
    denies_warnings: bool,
    cache: Option<PathBuf>,
    cancel: Cancel,
    /// Set when nobody awaits the run any more. `cancel` cannot serve, since other runs may share it.
    abandon: Cancel,
    on_progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl Options {
    /// Uses at most `jobs` working threads. The default is the number of CPUs that the cgroup
    /// allows. Results do not depend on it.
    #[must_use]
    pub fn jobs(mut self, jobs: usize) -> Self {
        self.jobs = Some(jobs.max(1));
        self
    }

    /// Adds a platform that each image must have, in place of this machine's.
    #[must_use]
    pub fn platform(mut self, platform: Platform) -> Self {
        self.platforms.push(platform);
        self
    }

    /// Adds images that must be present.
    #[must_use]
    pub fn expect(mut self, images: ImageList) -> Self {
        self.expected.extend(images.names().iter().cloned());
        self
    }

    /// Reports `code` as a note, with no effect on the verdict.
    #[must_use]
    pub fn allow(mut self, code: Code) -> Self {
        self.allowed.push((code, None));
        self
    }

    /// Like [`allow`](Self::allow), for one image, given by name or id. A name with no tag
    /// stands for every tag.
    #[must_use]
    pub fn allow_for(mut self, code: Code, image: impl Into<String>) -> Self {
        self.allowed.push((code, Some(image.into())));
        self
    }

    /// Reports `code` as an error, except where it is [allowed](Self::allow).
    #[must_use]
    pub fn deny(mut self, code: Code) -> Self {
        self.denied.push(code);
        self
    }

    /// Reports every warning as an error, except where it is [allowed](Self::allow).
    #[must_use]
    pub fn deny_warnings(mut self) -> Self {
        self.denies_warnings = true;
        self
    }

    /// Keeps each verified layer's file list in `folder`, with a hash of each file. A later scan of
    /// a node compares its snapshots with that, and needs neither the layer nor the network.
    ///
    /// There is none by default. The folder is made if it is absent, and one that cannot be written
    /// costs a note in the report. Several runs may use it at once, and it may be copied to other
    /// machines. It guards against accidents: whoever can write to it can hide damage.
    #[must_use]
    pub fn cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = Some(folder.into());
        self
    }

    /// Calls `callback` as bytes are read, from any working thread.
    #[must_use]
    pub fn on_progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.on_progress = Some(Arc::new(callback));
        self
    }

    /// Lets `cancel` stop the run.
    #[must_use]
    pub fn cancel_with(mut self, cancel: Cancel) -> Self {
        self.cancel = cancel;
        self
    }

    /// The folder that the program and its services use as their [cache](Self::cache):
    /// `/var/cache/imgverify` for root, and else `imgverify` in the user's XDG cache folder.
    pub fn usual_cache() -> Option<PathBuf> {
        // In a rootless daemon's namespace its user is uid 0, but does not own the machine's folders.
        if rustix::process::geteuid().is_root() && fs::metadata("/").is_ok_and(|top| top.uid() == 0)
        {
            return Some("/var/cache/imgverify".into());
        }
        let folder = match env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
            Some(folder) if folder.is_absolute() => folder,
            _ => env::home_dir()?.join(".cache"),
        };
        Some(folder.join("imgverify"))
    }

    /// Whether a [cache](Self::cache) was given.
    pub fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// The folder of the [cache](Self::cache), if one was given.
    pub fn cache_folder(&self) -> Option<&Path> {
        self.cache.as_deref()
    }

    /// Whether `report`, of a run with these options, has the note that the cache was not written.
    #[doc(hidden)]
    pub fn has_cache_failed(&self, report: &crate::report::Report) -> bool {
        let Some(cache) = &self.cache else { return false };
        let cache = Some(cache.display().to_string());
        report.findings().iter().any(|own| own.code == Code::Unverified && own.location == cache)
    }

    /// Whether the handle of [`cancel_with`](Self::cancel_with) was used.
    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_cancelled()
    }

    /// These options for one run, and a handle that stops only that run.
    pub(crate) fn abandonable(&self) -> (Self, Cancel) {
        let abandon = Cancel::default();
        (Self { abandon: abandon.clone(), ..self.clone() }, abandon)
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("jobs", &self.jobs)
            .field("platforms", &self.platforms)
            .field("expected", &self.expected)
            .field("allowed", &self.allowed)
            .field("denied", &self.denied)
            .field("denies_warnings", &self.denies_warnings)
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}

/// Stops a run from another thread. The run then returns [`Error::Cancelled`].
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// Stops every run that was given this handle or a clone of it.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Setting the flag cancels, as a signal handler can do.
impl From<Arc<AtomicBool>> for Cancel {
    fn from(flag: Arc<AtomicBool>) -> Self {
        Self(flag)
    }
}

/// How far a run has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes read so far, as they are stored.
    pub done: u64,
    /// Bytes to read in all, where that is known. It grows if something must be read again.
    pub total: Option<u64>,
}

/// One run's view of its [`Options`], with its progress.
#[derive(Debug)]
pub struct Run {
    options: Options,
    /// The bound on working threads.
    pub jobs: usize,
    done: AtomicU64,
    total: AtomicU64,
    /// What `total` is expected to reach.
    forecast: AtomicU64,
    unpacked: AtomicU64,
    /// Whether `unpacked` has passed its limit.
    exploded: AtomicBool,
    cache: Option<Cache>,
    reading: Reading,
    rate_limit: Option<RateLimit>,
}

impl Run {
    /// Starts a run.
    pub fn new(options: &Options) -> Self {
        let cpus = || thread::available_parallelism().map_or(1, usize::from);
        let jobs = options.jobs.unwrap_or_else(cpus);
        Self {
            options: options.clone(),
            jobs,
            done: AtomicU64::new(0),
            total: AtomicU64::new(0),
            forecast: AtomicU64::new(0),
            unpacked: AtomicU64::new(0),
            exploded: AtomicBool::new(false),
            cache: options.cache.as_deref().map(Cache::new),
            reading: Reading::new(true),
            rate_limit: None,
        }
    }

    /// Without `direct`, the run trusts the page cache.
    #[must_use]
    pub fn direct(self, direct: bool) -> Self {
        Self { reading: Reading::new(direct), ..self }
    }

    /// Starts a run on a node.
    pub fn on_node(options: &Options, direct: bool, rate: Option<NonZero<u64>>) -> Self {
        let rate_limit = rate.map(|rate| RateLimit::new(rate, Instant::now()));
        let mut run = Self { rate_limit, ..Self::new(options).direct(direct) };
        run.reading.is_rate_limited = rate.is_some();
        run
    }

    /// The cache, if the options name one.
    pub fn cache(&self) -> Option<&Cache> {
        self.cache.as_ref()
    }

    /// Prunes the cache, if there is one, and puts it on the disk. `verified` has the diff IDs
    /// of layers that a node may yet pull.
    pub fn finish_cache(&self, verified: &HashSet<Digest>) {
        if let Some(cache) = &self.cache {
            cache.prune(|holders| verified.iter().for_each(|entry| holders.await_pull(*entry)));
            cache.sync();
        }
    }

    /// How files are read.
    pub fn reading(&self) -> &Reading {
        &self.reading
    }

    /// Waits until `bytes` that were just read are within the rate limit, or the run is cancelled.
    pub fn throttle(&self, bytes: u64) {
        let Some(limit) = &self.rate_limit else { return };
        let due = limit.charge(bytes, Instant::now());
        while let Some(left) = due.checked_duration_since(Instant::now())
            && self.proceed().is_ok()
        {
            thread::sleep(left.min(LONGEST_SLEEP));
        }
    }

    /// The platforms that were asked for, if any.
    pub fn platforms(&self) -> &[Platform] {
        &self.options.platforms
    }

    /// The platforms that were asked for, or else this machine's.
    pub fn platforms_or_host(&self) -> Vec<Platform> {
        if self.platforms().is_empty() { vec![Platform::host()] } else { self.platforms().to_vec() }
    }

    /// The normalised names of the images that must be present.
    pub fn expected(&self) -> &[String] {
        &self.options.expected
    }

    /// The codes that are allowed, each for one image or for all.
    pub fn allowed(&self) -> &[(Code, Option<String>)] {
        &self.options.allowed
    }

    pub(crate) fn denied(&self) -> &[Code] {
        &self.options.denied
    }

    pub(crate) fn denies_warnings(&self) -> bool {
        self.options.denies_warnings
    }

    /// Announces that `bytes` more are to be read.
    pub fn plan(&self, bytes: u64) {
        self.total.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Says that about `bytes` more will be announced, bit by bit.
    pub fn forecast(&self, bytes: u64) {
        let total = self.total.load(Ordering::Relaxed);
        self.forecast.store(total.saturating_add(bytes), Ordering::Relaxed);
    }

    fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed).max(self.forecast.load(Ordering::Relaxed))
    }

    /// Records that `bytes` were read, and keeps to the rate limit.
    pub fn advance(&self, bytes: u64) {
        self.throttle(bytes);
        self.add_progress(bytes);
    }

    /// Records bytes that the rate limit has counted already.
    pub fn add_progress(&self, bytes: u64) {
        let done = self.done.fetch_add(bytes, Ordering::Relaxed).saturating_add(bytes);
        if let Some(callback) = &self.options.on_progress {
            let total = self.total();
            callback(Progress { done, total: (total >= done).then_some(total) });
        }
    }

    /// Counts `bytes` that were unpacked, or other work that costs as much, against the expansion
    /// limit. Fails once that is too much for all that is stored.
    /// Each layer's own bound misses a bomb that is nested, spread over layers, or of unknown size.
    pub fn charge(&self, bytes: u64) -> Result<(), Limit> {
        let stored = self.done.load(Ordering::Relaxed).max(self.total());
        let unpacked = self.unpacked.fetch_add(bytes, Ordering::Relaxed).saturating_add(bytes);
        if unpacked <= limit::unpacked_size(stored) {
            return Ok(());
        }
        self.exploded.store(true, Ordering::Relaxed);
        Err(Limit::Expansion)
    }

    /// Fails once the run is cancelled, or has unpacked too much.
    pub fn proceed(&self) -> Result<()> {
        if self.options.cancel.is_cancelled() || self.options.abandon.is_cancelled() {
            Err(Error::Cancelled)
        } else if self.exploded.load(Ordering::Relaxed) {
            Err(error::past_limit(Limit::Expansion, "the input"))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_run_unpacks_adds_up() {
        let run = Run::new(&Options::default());
        run.plan(1);
        assert_eq!(run.charge(Limit::Expansion.value()), Ok(()));
        assert_eq!(run.charge(1000), Ok(()));
        assert!(run.proceed().is_ok());
        assert_eq!(run.charge(1), Err(Limit::Expansion));
        assert!(matches!(run.proceed(), Err(Error::Limit { limit: Limit::Expansion, .. })));
    }
}
