//! What every part of the evidence is gathered from.

use imgverify_engine::Run;

use crate::{
    containerd::Containerd, evidence::blobs::Blobs, inventory::Inventory, settings::Settings,
};

pub(crate) struct Context<'a> {
    pub(crate) containerd: &'a Containerd,
    pub(crate) settings: &'a Settings,
    pub(crate) run: &'a Run,
    pub(crate) inventory: &'a Inventory,
}

impl Context<'_> {
    pub(crate) fn blobs(&self) -> Blobs<'_> {
        Blobs { root: &self.containerd.root, sources: &self.settings.against, run: self.run }
    }
}
