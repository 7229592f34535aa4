//! Counts start checks against a run's expansion limit. Each check has a budget of its own, but any
//! number of images can share one layer that uses all of it.

use std::{cell::Cell, sync::Arc};

use super::{Machine, Outcome, Workload, check_view};
use crate::{
    Run,
    layer::{
        Reread,
        program::{Program, busybox::Applets},
    },
    rootfs::{
        Tree,
        tree::TreeView,
        view::{Stat, Unreadable, View},
    },
};

/// For one step of a check's own budget.
const STEP: u64 = 4096;
/// For a path that is looked up, besides its length and the number of layers.
const LOOKUP: u64 = 256;
/// For each byte of a path or a text, each layer, and each entry that is searched.
const ITEM: u64 = 16;

/// [`check`](super::check), at the cost of `run`. Once that is past its limit, [`Run::proceed`] fails.
pub fn check_within(
    run: &Run,
    tree: &Tree,
    reread: &Reread,
    workload: &Workload,
    machine: &Machine,
) -> Outcome {
    let view = Metered { view: TreeView { tree, reread }, cost: Cell::new(0) };
    let outcome = check_view(&view, workload, machine);
    let steps = STEP.saturating_mul(outcome.steps as u64);
    let _ = run.unpack(view.cost.get().saturating_add(steps));
    outcome
}

struct Metered<'a> {
    view: TreeView<'a>,
    cost: Cell<u64>,
}

impl Metered<'_> {
    /// Counts a lookup of `path` that also handled `items`.
    fn count(&self, path: &[u8], items: usize) {
        let items = path.len() + self.view.tree.layers.len() + items;
        self.cost.set(self.cost.get() + LOOKUP + ITEM * items as u64);
    }
}

impl View for Metered<'_> {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        let stat = View::stat(&self.view, path)?;
        self.count(path, stat.as_ref().map_or(0, |stat| stat.link.len()));
        Ok(stat)
    }

    fn program(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable> {
        self.count(path, 0);
        self.view.program(path)
    }

    fn text(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        let text = self.view.text(path)?;
        self.count(path, text.len());
        Ok(text)
    }

    fn applets(&self, path: &[u8]) -> Result<Option<Applets>, Unreadable> {
        self.count(path, 0);
        self.view.applets(path)
    }

    fn list(&self, directory: &[u8]) -> Option<Vec<Vec<u8>>> {
        let names = self.view.list(directory)?;
        self.count(directory, names.iter().map(Vec::len).sum());
        Some(names)
    }

    fn size(&self, path: &[u8]) -> Option<u64> {
        self.count(path, 0);
        self.view.size(path)
    }

    fn find(&self, name: &[u8]) -> Option<Vec<u8>> {
        let layers = &self.view.tree.layers;
        self.count(name, layers.iter().map(|listing| listing.count() as usize).sum());
        self.view.find(name)
    }

    fn deleted_by(&self, path: &[u8]) -> Option<usize> {
        self.count(path, path.len() * self.view.tree.layers.len());
        self.view.deleted_by(path)
    }
}
