//! Reads blobs from where they are: the node's content store, or the archive given to compare against.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    io::{self, Read},
    path::Path,
    sync::{Mutex, OnceLock, PoisonError},
};

use crate::{
    Digest, Error, Result, Run,
    layer::Pass,
    node::containerd::content,
    parallel,
    supply::{Held, Place, Supply},
};

/// Where the bytes of a blob can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    pub(crate) digest: Digest,
    pub(crate) size: u64,
    /// Its place in the archive, or `None` for the node's own file.
    pub(crate) place: Option<Place>,
}

/// The archive to compare against. It is not opened until something is needed from it.
pub(crate) struct Spare<'a> {
    pub(crate) supply: Option<&'a dyn Supply>,
    run: &'a Run,
    held: OnceLock<Vec<Held>>,
    failure: Mutex<Option<Error>>,
}

impl<'a> Spare<'a> {
    pub(crate) fn new(supply: Option<&'a dyn Supply>, run: &'a Run) -> Self {
        Self { supply, run, held: OnceLock::new(), failure: Mutex::new(None) }
    }

    /// What it holds. If it cannot be read that is nothing, and [`check`](Self::check) fails.
    pub(crate) fn held(&self) -> &[Held] {
        self.held.get_or_init(|| {
            let inventory = self.supply.map_or(Ok(Vec::new()), |supply| supply.inventory(self.run));
            inventory
                .map_err(|error| {
                    *self.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error)
                })
                .unwrap_or_default()
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }

    pub(crate) fn document(&self, digest: Digest) -> Option<&[u8]> {
        self.held().iter().find(|held| held.digest == digest)?.document.as_deref()
    }

    /// A blob in it for which `wanted` holds.
    pub(crate) fn find(&self, wanted: impl Fn(&Held) -> bool) -> Option<Origin> {
        let held = self.held().iter().find(|held| held.place.is_some() && wanted(held))?;
        Some(Origin { digest: held.digest, size: held.size, place: held.place })
    }
}

/// Calls `visit` with the position and the bytes of each of `origins`, which must all differ.
/// The node's files are read side by side, largest first. The inner errors are theirs.
pub(crate) fn read_each<T: Send>(
    root: &Path,
    supply: Option<&dyn Supply>,
    run: &Run,
    origins: &[Origin],
    visit: impl Fn(usize, Pass<'_>, &mut dyn Read) -> Result<io::Result<T>> + Sync,
) -> Result<Vec<io::Result<T>>> {
    let mut own: Vec<_> =
        origins.iter().enumerate().filter(|(_, origin)| origin.place.is_none()).collect();
    own.sort_by_key(|(_, origin)| Reverse(origin.size));
    let sizes: Vec<_> = own.iter().map(|(_, origin)| origin.size).collect();
    run.plan(sizes.iter().fold(0, |sum, size| sum.saturating_add(*size)));
    let two_threads = parallel::leaves_threads_idle(run, &sizes);
    let results = Mutex::new(parallel::map(run, &own, |&(position, origin)| {
        Ok(match content::open(root, origin.digest) {
            Ok((mut file, size)) => (
                position,
                visit(position, Pass { two_threads, ..Pass::new(run, size) }, &mut file)?,
            ),
            Err(error) => (position, Err(error)),
        })
    })?);

    let places: BTreeSet<_> = origins.iter().filter_map(|origin| origin.place).collect();
    if let Some(supply) = supply.filter(|_| !places.is_empty()) {
        supply.deliver(run, &places, &|place, bytes| {
            let Some(position) = origins.iter().position(|origin| origin.place == Some(place))
            else {
                return Ok(());
            };
            let result = visit(
                position,
                Pass { metered: false, ..Pass::new(run, origins[position].size) },
                bytes,
            )?;
            results.lock().unwrap_or_else(PoisonError::into_inner).push((position, result));
            Ok(())
        })?;
    }
    let mut ordered: Vec<_> = origins.iter().map(|_| Err(io::ErrorKind::NotFound.into())).collect();
    for (position, result) in results.into_inner().unwrap_or_else(PoisonError::into_inner) {
        ordered[position] = result;
    }
    Ok(ordered)
}
