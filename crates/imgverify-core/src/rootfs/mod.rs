//! Root filesystems: merged from layers, and looked into as a container would.

mod apply;
pub(crate) mod tree;
pub(crate) mod view;

use std::{collections::HashMap, sync::Arc};

pub use self::{apply::Rules, tree::Tree};
use crate::{Code, Digest, image::Layer, layer::Listing, path, report::Draft};

/// A tree, or else the finding if a layer does not apply, or nothing if its file list is unknown.
pub type Merged = Result<Arc<Tree>, Option<Box<Draft>>>;

/// Merges chains of layers, each shared prefix once.
#[derive(Debug)]
pub struct Forest {
    rules: Rules,
    trees: HashMap<Digest, Arc<Tree>>,
}

impl Forest {
    /// A forest whose layers are applied by `rules`.
    pub fn new(rules: Rules) -> Self {
        Self { rules, trees: HashMap::new() }
    }

    /// The tree of `layers`, whose file lists come from `listing`.
    pub fn merge(
        &mut self,
        layers: &[Layer],
        mut listing: impl FnMut(&Layer) -> Option<Arc<Listing>>,
    ) -> Merged {
        let mut tree = None;
        for layer in layers {
            if !self.trees.contains_key(&layer.chain_id) {
                let applied = Tree::apply(tree, listing(layer).ok_or(None)?, self.rules);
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
        Draft::new(
            Code::LayerInvalid,
            format!("layer {} cannot be unpacked", layer.diff_id.short()),
        )
        .cause(format!("{}: {}", path::show(&self.path), self.why))
        .layer(layer.diff_id)
        .path(&self.path)
        .symptom("failed to extract layer")
        .fix("build the image again")
    }
}
