//! What a layer source is asked for, and how it answers.

use std::{
    fmt,
    io::{self, Read},
    sync::Mutex,
};

use crate::{Digest, Result, Run, run::parallel::lock};

/// What a wanted blob is. A registry serves manifests apart from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum BlobKind {
    /// An index or a manifest.
    Manifest,
    /// An image config.
    Config,
    /// A layer, or another blob below a manifest.
    Layer,
}

/// One blob to ask for. [`Wanted`] describes the fields.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct Need {
    pub kind: BlobKind,
    pub digest: Digest,
    pub size: Option<u64>,
    pub diff_id: Option<Digest>,
    pub image_names: Vec<String>,
}

impl Need {
    /// The need for exactly this blob.
    pub fn blob(kind: BlobKind, digest: Digest, size: u64) -> Self {
        Self { kind, digest, size: Some(size), diff_id: None, image_names: Vec::new() }
    }
}

/// The answer to an offer.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reply {
    /// The blob is no longer wanted.
    Accepted,
    /// The bytes are not the wanted blob. Another copy may be offered.
    Wrong,
    /// Reading the bytes failed with this error. The blob may be offered again, from its start.
    Broken(io::Error),
}

type Receiver<'a> = &'a (dyn Fn(usize, u64, &mut dyn Read) -> Result<Reply> + Sync);

#[derive(Default)]
struct State {
    delivered: bool,
    reasons: Vec<String>,
}

/// The blobs that a [`LayerSource`](super::LayerSource) is asked for at one time.
pub struct Request<'a> {
    run: &'a Run,
    needs: &'a [Need],
    receiver: Receiver<'a>,
    states: Vec<Mutex<State>>,
    /// Held during an offer, so that a receiver never gets two copies of one blob at once.
    offers: Vec<Mutex<()>>,
}

impl<'a> Request<'a> {
    pub(super) fn new(run: &'a Run, needs: &'a [Need], receiver: Receiver<'a>) -> Self {
        let states = needs.iter().map(|_| Mutex::default()).collect();
        let offers = needs.iter().map(|_| Mutex::default()).collect();
        Self { run, needs, receiver, states, offers }
    }

    /// The blobs that have not been delivered yet.
    pub fn wanted(&self) -> impl Iterator<Item = Wanted<'_>> {
        let all = (0..self.needs.len()).map(|position| Wanted { request: self, position });
        all.filter(|wanted| !wanted.is_delivered())
    }

    /// How many blobs are worth offering at once.
    pub fn jobs(&self) -> usize {
        self.run.jobs
    }

    /// Adds `bytes` that the source is about to read to the total of the run's progress.
    pub fn plan(&self, bytes: u64) {
        self.run.plan(bytes);
    }

    /// Reports `bytes` as read, and waits if the run has a rate limit. Bytes that are offered do
    /// not count as progress by themselves.
    pub fn advance(&self, bytes: u64) {
        self.run.advance(bytes);
    }

    /// Says whether to go on. Call it between long steps, and while waiting.
    ///
    /// # Errors
    /// If the run must end, as when it is cancelled. Return the error.
    pub fn proceed(&self) -> Result<()> {
        self.run.proceed()
    }

    pub(super) fn into_reasons(self) -> Vec<Vec<String>> {
        self.states.iter().map(|state| std::mem::take(&mut lock(state).reasons)).collect()
    }
}

/// The run of `request`. It is not a method, so that it stays out of the public API.
pub fn run_of<'a>(request: &Request<'a>) -> &'a Run {
    request.run
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.wanted()).finish()
    }
}

/// One blob of a [`Request`].
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    request: &'a Request<'a>,
    position: usize,
}

impl<'a> Wanted<'a> {
    fn need(&self) -> &'a Need {
        &self.request.needs[self.position]
    }

    /// What the blob is.
    pub fn kind(&self) -> BlobKind {
        self.need().kind
    }

    /// The digest by which the node's manifest names it. With no manifest, it is the diff ID.
    pub fn digest(&self) -> Digest {
        self.need().digest
    }

    /// The size of the blob with that digest, where a manifest gives it.
    pub fn size(&self) -> Option<u64> {
        self.need().size
    }

    /// Present if any blob will do that decompresses to this digest. Otherwise only the blob
    /// with [`digest`](Self::digest) will.
    pub fn diff_id(&self) -> Option<Digest> {
        self.need().diff_id
    }

    /// The names of the images that have it, as containerd stores them.
    pub fn image_names(&self) -> &'a [String] {
        &self.need().image_names
    }

    /// Whether an offer has been accepted.
    pub fn is_delivered(&self) -> bool {
        lock(&self.request.states[self.position]).delivered
    }

    /// Hands over a copy that is stored in `size` bytes. They are read once, on this thread.
    ///
    /// # Errors
    /// If the run must end, as when it is cancelled. Return the error from `fetch`.
    pub fn offer(&self, size: u64, bytes: &mut dyn Read) -> Result<Reply> {
        let _turn = lock(&self.request.offers[self.position]);
        if self.is_delivered() {
            return Ok(Reply::Accepted);
        }
        let reply = (self.request.receiver)(self.position, size, bytes)?;
        if matches!(reply, Reply::Accepted) {
            lock(&self.request.states[self.position]).delivered = true;
        }
        Ok(reply)
    }

    /// Says why this source cannot supply it. The report shows that if no other source can.
    /// It must hold no secret. Blobs that fail for the same reason make one finding.
    pub fn give_up(&self, reason: impl Into<String>) {
        lock(&self.request.states[self.position]).reasons.push(reason.into());
    }
}

impl fmt::Debug for Wanted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.need().fmt(f)
    }
}
