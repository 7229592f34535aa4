//! Another containerd store as a layer source.

use std::{io::Read, path::PathBuf};

use imgverify_engine::{
    Digest, Result,
    run::parallel,
    source::{self, LayerSource, Reply, Request, Wanted},
};

use super::{files::Directories, layer::RebuiltLayer};
use crate::{
    containerd::{Containerd, Location, content, rebuild},
    snapshotter::{self, Choice},
};

/// It is looked at anew for each request, as its daemon may be running.
#[derive(Debug)]
pub struct Neighbour {
    root: PathBuf,
}

impl Neighbour {
    /// The store in the containerd root `root`, if that holds one.
    pub fn open(root: PathBuf) -> Result<Self> {
        Location::root(&root).map(|_| Self { root })
    }

    /// The directories of its snapshots.
    pub fn directories(&self) -> Result<Directories> {
        let containerd = Containerd::open(&Location::root(&self.root)?)?;
        let (used, last_seen) = Default::default();
        let all = snapshotter::find_all(&containerd, &Choice::default(), &used, &last_seen)?;
        Ok(Directories::of(all.iter()))
    }

    fn offer_blob(&self, request: &Request<'_>, wanted: Wanted<'_>, digest: Digest) -> Result<()> {
        let Ok((file, size)) = content::open(&self.root, digest) else { return Ok(()) };
        let mut bytes = source::run_of(request).reading().stream(file, size);
        self.offer(request, wanted, size, &mut bytes)
    }

    fn offer(
        &self,
        request: &Request<'_>,
        wanted: Wanted<'_>,
        size: u64,
        bytes: &mut dyn Read,
    ) -> Result<()> {
        request.plan(size);
        let root = self.root.display();
        match wanted.offer(size, bytes)? {
            Reply::Accepted => {}
            Reply::Broken(error) => {
                wanted.give_up(format!("the copy in {root} cannot be read: {error}"));
            }
            _ => wanted.give_up(format!("the copy in {root} is damaged")),
        }
        request.advance(size);
        Ok(())
    }
}

/// The layer that would do for `wanted`. The digest of a plain layer is its diff ID.
fn diff_id_of(wanted: &Wanted<'_>) -> Digest {
    wanted.diff_id().unwrap_or(wanted.digest())
}

impl LayerSource for Neighbour {
    fn describe(&self) -> String {
        self.root.display().to_string()
    }

    fn fetch(&self, request: &Request<'_>) -> Result<()> {
        let run = source::run_of(request);
        let all = Vec::from_iter(request.wanted());
        parallel::map(run, &all, |wanted| self.offer_blob(request, *wanted, wanted.digest()))?;
        if request.wanted().next().is_none() {
            return Ok(());
        }

        // It may have the same layer under another compression, or only in a snapshot.
        let blobs = rebuild::layer_blobs(&self.root);
        let directories = self.directories()?;
        for wanted in request.wanted() {
            for digest in wanted.diff_id().and_then(|own| blobs.get(&own)).into_iter().flatten() {
                if *digest != wanted.digest() && !wanted.is_delivered() {
                    self.offer_blob(request, wanted, *digest)?;
                }
            }
            if !wanted.is_delivered()
                && let Ok(layer) = RebuiltLayer::find(run, &directories, diff_id_of(&wanted))?
            {
                self.offer(request, wanted, layer.size, &mut layer.read(run))?;
            }
        }
        Ok(())
    }

    fn diff_ids(&self, _: &Request<'_>) -> Result<Vec<Digest>> {
        Ok(rebuild::layer_blobs(&self.root).into_keys().collect())
    }
}
