//! How containerd makes the directories that a layer implies, on rootful overlayfs.
//!
//! It copies each one's owner and mode from the nearest lower layer that has the path. It looks into
//! each layer's own directory, where a whiteout is a device node, and gives up on `ENOTDIR`.

use super::{
    budget::{Budget, LOOKUP},
    tree::{Node, Tree},
};
use crate::{Limit, fs::path, layer::meta::Kind};

/// Whether that search fails for the rooted `directory`, whose last `implied` names are new.
pub(super) fn search_fails(
    below: &Tree,
    directory: &[u8],
    implied: usize,
    budget: &Budget<'_>,
) -> Result<bool, Limit> {
    if implied == 0 {
        return Ok(false);
    }
    // The search for the whole path is the last to succeed, so it alone decides.
    let names: Vec<&[u8]> = path::names(directory).collect();
    for tree in below.history() {
        let position = tree.layers.len().saturating_sub(1);
        if usize::from(tree.root.layer) != position {
            continue;
        }
        let (mut level, mut depth) = (&*tree.root, 0);
        while let Some(Some(Node::Directory(child))) =
            names.get(depth).and_then(|name| level.changes.get(*name))
        {
            level = child;
            depth += 1;
        }
        budget.spend(depth + 1, LOOKUP)?;
        let Some(name) = names.get(depth) else { return Ok(false) };
        let is_last = depth + 1 == names.len();
        match level.changes.get(*name) {
            None => {}
            // A whiteout in the lowest layer leaves no trace.
            Some(None) if position == 0 => {}
            Some(Some(node)) if tree.kind(node) == Kind::Symlink => return Ok(false),
            Some(_) => return Ok(!is_last),
        }
    }
    Ok(false)
}
