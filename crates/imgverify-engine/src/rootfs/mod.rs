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

pub use self::{apply::Rules, tree::Tree};
use self::{apply::Why, budget::Budget};
use crate::{
    Code, Digest, Limit, Result, Run,
    fs::path,
    layer::Listing,
    oci::image::Layer,
    report::Draft,
    run::{error, limit},
};

/// A tree, or else the finding if a layer does not apply, or nothing if its file list is unknown.
pub type Merged = Result<Arc<Tree>, Option<Box<Draft>>>;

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
    /// limit gives an `unverified` finding.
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
                let applied = applied.map_err(|refusal| Some(Box::new(refusal.draft(layer))))?;
                self.trees.insert(layer.chain_id, Arc::new(applied));
            }
            tree = self.trees.get(&layer.chain_id).cloned();
        }
        Ok(tree.unwrap_or_default())
    }
}

impl apply::Refusal {
    pub(crate) fn draft(&self, layer: &Layer) -> Draft {
        let name = format!("layer {}", layer.diff_id.short());
        let why = match self.why {
            Why::Invalid(why) => why,
            Why::Limit(limit) => {
                let message = format!("{name} is past the {limit}, so its files were not checked");
                return Draft::new(Code::Unverified, message).layer(layer.diff_id);
            }
        };
        Draft::new(Code::LayerInvalid, format!("{name} cannot be unpacked"))
            .cause(format!("{}: {why}", path::show(&self.path)))
            .layer(layer.diff_id)
            .path(&self.path)
            .symptom("failed to extract layer")
            .fix("build the image again")
    }
}
