//! Root filesystems: merged from layers, and looked into as a container would.

mod apply;
mod budget;
mod parents;
pub mod tree;
pub mod view;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

pub(crate) use self::apply::Why;
use self::budget::Budget;
pub use self::{
    apply::{Refusal, Rules},
    tree::Tree,
};
use crate::{
    Digest, Limit, Result, Run,
    layer::Listing,
    oci::image::{Layer, Problem},
    run::{error, limit},
};

/// A tree, or else the problem if a layer does not apply, or nothing if its file list is unknown.
pub type Merged = Result<Arc<Tree>, Option<Box<Problem>>>;

/// Merges chains of layers that are yet to be unpacked, each shared prefix once.
#[derive(Debug)]
pub struct Forest {
    rules: Rules,
    trees: HashMap<Digest, Arc<Tree>>,
    /// What further trees may cost. Each new layer adds to it, by its packed size.
    budget: u64,
    diff_ids: HashSet<Digest>,
}

impl Forest {
    /// A forest whose layers are applied by `rules`.
    pub fn new(rules: Rules) -> Self {
        let budget = Limit::Expansion.value();
        Self { rules, trees: HashMap::new(), budget, diff_ids: HashSet::new() }
    }

    /// The tree of `layers`, whose file lists come from `listing`. One that is past the expansion
    /// limit is refused.
    pub fn merge(
        &mut self,
        layers: &[Layer],
        listing: impl FnMut(&Layer) -> Option<Arc<Listing>>,
    ) -> Merged {
        self.merge_for(None, layers, listing)
    }

    /// Like [`merge`](Self::merge), but the tree also counts against the expansion limit of `run`.
    /// In a compressed archive, layers can be far larger than what was read.
    pub fn merge_within(
        &mut self,
        run: &Run,
        layers: &[Layer],
        listing: impl FnMut(&Layer) -> Option<Arc<Listing>>,
    ) -> Result<Merged> {
        let merged = self.merge_for(Some(run), layers, listing);
        run.proceed()?;
        if self.budget == 0 {
            return Err(error::past_limit(Limit::Expansion, "the input"));
        }
        Ok(merged)
    }

    fn merge_for(
        &mut self,
        run: Option<&Run>,
        layers: &[Layer],
        mut listing: impl FnMut(&Layer) -> Option<Arc<Listing>>,
    ) -> Merged {
        let mut tree = None;
        for layer in layers {
            if !self.trees.contains_key(&layer.chain_id) {
                let listing = listing(layer).ok_or(None)?;
                if self.diff_ids.insert(layer.diff_id) {
                    let earned = layer.blob.size.saturating_mul(limit::EXPANSION_RATIO);
                    self.budget = self.budget.saturating_add(earned);
                }
                let budget = Budget::new(self.budget, run);
                let applied = Tree::predict(tree, listing, self.rules, &budget);
                self.budget = budget.left();
                let applied = applied
                    .map_err(|refusal| Some(Box::new(Problem::Refused(layer.diff_id, refusal))))?;
                self.trees.insert(layer.chain_id, Arc::new(applied));
            }
            tree = self.trees.get(&layer.chain_id).cloned();
        }
        Ok(tree.unwrap_or_default())
    }
}
