//! Further passes over a layer, for the bytes that the first pass did not keep.
//!
//! A check returns what it lacked as [`Wanted`]. [`until_complete`] has those layers read again,
//! and repeats the check with the new listings, as [`Reread`], beside the first ones.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::{
    Listing,
    keep::{Request, Requests},
};
use crate::{Digest, Result};

/// The most times that one layer is read again.
const PASSES_PER_LAYER: usize = 5;
/// The most times that a check is repeated.
const ROUNDS: usize = 24;
/// A check stops at the first file that it lacks, so each round may lead to just one more layer.
/// After this many layers of an image, the rest are read at once.
const ONE_BY_ONE: usize = 4;

/// The files whose bytes a check lacked, by the diff ID of their layer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted(BTreeMap<Digest, Requests>);

impl Wanted {
    /// Whether the check lacked nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The diff IDs of the layers to read again.
    pub fn layers(&self) -> impl Iterator<Item = Digest> {
        self.0.keys().copied()
    }

    /// What to keep of one layer, for [`Pass::requests`](super::Pass::requests).
    pub fn of(&self, diff_id: Digest) -> Option<&Requests> {
        self.0.get(&diff_id)
    }

    /// Adds all that `other` wants.
    pub fn merge(&mut self, other: &Wanted) {
        for (diff_id, requests) in &other.0 {
            self.0.entry(*diff_id).or_default().merge(requests);
        }
    }

    /// Also wants the usual parts of all `layers`, if the check that lacked something of them
    /// goes from one to the next, as in an image that Nix has built.
    pub fn widen(&mut self, layers: &[Arc<Listing>], reread: &Reread) {
        let diff_ids = layers.iter().filter_map(|listing| listing.diff_id());
        let read_again = diff_ids.clone().filter(|diff_id| reread.0.contains_key(diff_id));
        if !self.is_empty() && read_again.count() >= ONE_BY_ONE {
            for diff_id in diff_ids {
                self.0.entry(diff_id).or_default();
            }
        }
    }

    pub fn add(&mut self, request: &Request) {
        self.0.entry(request.layer).or_default().add(request.entry, &request.ranges);
    }
}

/// The listings that further passes gave, by diff ID. Only the bytes that they keep are used.
#[derive(Clone, Debug, Default)]
pub struct Reread(HashMap<Digest, Arc<Listing>>);

impl Reread {
    /// The listing of the same layer as `first` that keeps the most.
    pub(crate) fn latest<'a>(&'a self, first: &'a Listing) -> &'a Listing {
        match first.diff_id().and_then(|diff_id| self.0.get(&diff_id)) {
            Some(later) if later.count() == first.count() => later,
            _ => first,
        }
    }
}

/// Repeats `check` until it lacks nothing, or nothing more can be had, and gives its last result.
///
/// `read` makes a pass over each wanted layer that it can reach, and returns the listings.
pub fn until_complete<T>(
    mut check: impl FnMut(&Reread) -> Result<(T, Wanted)>,
    mut read: impl FnMut(&Wanted) -> Result<Vec<Arc<Listing>>>,
) -> Result<T> {
    let mut reread = Reread::default();
    // A later listing replaces an earlier one, so each pass also keeps what was asked for before.
    let mut asked = Wanted::default();
    let mut passes: HashMap<Digest, usize> = HashMap::new();
    for _ in 0..ROUNDS {
        let (result, wanted) = check(&reread)?;
        let mut next = Wanted::default();
        for (diff_id, requests) in &wanted.0 {
            let all = asked.0.entry(*diff_id).or_default();
            let count = passes.entry(*diff_id).or_default();
            if (all.merge(requests) || *count == 0) && *count < PASSES_PER_LAYER {
                *count += 1;
                next.0.insert(*diff_id, all.clone());
            }
        }
        if next.is_empty() {
            return Ok(result);
        }
        let listings = read(&next)?;
        if listings.is_empty() {
            return Ok(result);
        }
        for listing in listings {
            if let Some(diff_id) = listing.diff_id() {
                reread.0.insert(diff_id, listing);
            }
        }
    }
    Ok(check(&reread)?.0)
}
