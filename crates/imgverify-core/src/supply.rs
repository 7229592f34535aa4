//! A second source of blobs, for those that a node has discarded or damaged.

use std::{collections::BTreeSet, fmt, io::Read, sync::Arc};

use crate::{Digest, Result, Run};

/// Where a supply keeps a blob. Only that supply knows what the numbers mean.
pub type Place = (usize, usize);

/// A blob that a [`Supply`] holds.
#[derive(Clone, Debug)]
pub struct Held {
    /// Where it is. A document that the supply makes up has no place.
    pub place: Option<Place>,
    /// The digest of its bytes.
    pub digest: Digest,
    /// Its size.
    pub size: u64,
    /// Its digest when it is decompressed.
    pub diff_id: Option<Digest>,
    /// Its bytes, if it is a JSON document.
    pub document: Option<Arc<[u8]>>,
}

/// Receives one blob, on any thread.
pub type Receiver<'a> = &'a (dyn Fn(Place, &mut dyn Read) -> Result<()> + Sync);

/// Supplies blobs. It may be a stream, so it is asked for many at a time. `Archive` is one.
pub trait Supply: fmt::Debug + Send + Sync {
    /// What to call it in a message.
    #[doc(hidden)]
    fn describe(&self) -> String;

    /// Hashes all that it holds.
    #[doc(hidden)]
    fn inventory(&self, run: &Run) -> Result<Vec<Held>>;

    /// Gives `receiver` the blobs at `places`.
    #[doc(hidden)]
    fn deliver(&self, run: &Run, places: &BTreeSet<Place>, receiver: Receiver<'_>) -> Result<()>;
}
