//! The record of which store needs which entries, and so of those that may be removed.
//!
//! An entry may be the only record of a discarded layer, or wait for a pull that is still to come.
//! So it may go only once a store has had its snapshot, and no store has it any more.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use super::{
    Cache, Key,
    intact::Identity,
    record::{Decoder, Encoder},
};
use crate::Digest;

/// A snapshot's need for one entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hold {
    pub chain_id: Digest,
    /// The diff ID or the blob digest that names the entry.
    pub entry: Digest,
}

#[derive(Debug, Default)]
pub struct Holders {
    stores: BTreeMap<Identity, BTreeSet<Hold>>,
    /// The entries that were held, and are not now.
    pub(super) released: BTreeSet<Digest>,
    /// Whether it differs from what was loaded.
    pub(super) has_changed: bool,
}

impl Holders {
    /// A damaged record counts as an empty one, which releases nothing.
    pub(super) fn load(cache: &Cache) -> Self {
        cache.read(Key::Holders, Self::decode).found().unwrap_or_default()
    }

    /// Adds `holds` to those of `store`, and ends those whose snapshot `is_gone`.
    pub fn hold(&mut self, store: Identity, holds: Vec<Hold>, is_gone: impl Fn(Digest) -> bool) {
        let own = self.stores.entry(store).or_default();
        for ended in own.extract_if(.., |hold| is_gone(hold.chain_id)) {
            self.released.insert(ended.entry);
            self.has_changed = true;
        }
        for hold in holds {
            self.has_changed |= own.insert(hold);
        }
        self.stores.retain(|_, holds| !holds.is_empty());
        for hold in self.stores.values().flatten() {
            self.has_changed |= self.released.remove(&hold.entry);
        }
    }

    /// Keeps `entry` until a store has had it once more.
    pub(crate) fn await_pull(&mut self, entry: Digest) {
        self.has_changed |= self.released.remove(&entry);
    }

    pub(super) fn encode(&self, out: &mut Encoder<'_>) -> io::Result<()> {
        out.number(self.stores.len() as u64)?;
        for (store, holds) in &self.stores {
            out.array(store)?;
            out.number(holds.len() as u64)?;
            for hold in holds {
                out.array(hold.chain_id.as_bytes())?;
                out.array(hold.entry.as_bytes())?;
            }
        }
        out.number(self.released.len() as u64)?;
        self.released.iter().try_for_each(|entry| out.array(entry.as_bytes()))
    }

    fn decode(input: &mut Decoder) -> io::Result<Self> {
        let digest = |input: &mut Decoder| input.array().map(Digest::from_bytes);
        let mut holders = Self::default();
        for _ in 0..input.number::<u64>()? {
            let holds = holders.stores.entry(input.array()?).or_default();
            for _ in 0..input.number::<u64>()? {
                holds.insert(Hold { chain_id: digest(input)?, entry: digest(input)? });
            }
        }
        for _ in 0..input.number::<u64>()? {
            holders.released.insert(digest(input)?);
        }
        Ok(holders)
    }
}
