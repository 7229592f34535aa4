//! Reads blobs from wherever they are: the node's content store, or a layer source.

use std::{
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use imgverify_engine::{
    Digest, Result, Run,
    layer::{Pass, Scan},
    run::parallel,
    source::{self, Delivery, LayerSource, Need, Received},
};

use crate::containerd::content;

/// One place where a blob can be read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlobCopy {
    /// A file in the node's content store.
    Node { digest: Digest, size: u64 },
    /// What the layer source at this position gives when it is asked for `need`.
    Source { source: usize, need: Arc<Need> },
}

/// Why a copy gave nothing.
#[derive(Debug)]
pub enum Unread {
    /// The node's file could not be read.
    Failed(io::Error),
    /// It has other bytes, or its source no longer supplies it.
    Changed,
}

impl BlobCopy {
    /// Accepts a pass over this copy if the bytes were the ones that it should have.
    pub fn accept(&self, scan: io::Result<Scan>) -> Received<Scan> {
        match self {
            Self::Node { digest, .. } => accept_if(scan, |scan| scan.digest == *digest),
            Self::Source { need, .. } => accept_for(need, scan),
        }
    }

    /// `sources` are the descriptions of the layer sources.
    pub fn describe(&self, sources: &[String]) -> String {
        match self {
            Self::Node { digest, .. } => format!("this node's blob {}", digest.short()),
            Self::Source { source, .. } => sources[*source].clone(),
        }
    }
}

/// Accepts a pass over what a source has offered if that is what `need` asks for.
pub fn accept_for(need: &Need, scan: io::Result<Scan>) -> Received<Scan> {
    accept_if(scan, |scan| match need.diff_id {
        Some(diff_id) => scan.diff_id == Some(diff_id),
        None => scan.digest == need.digest,
    })
}

pub(crate) fn accept_if(
    scan: io::Result<Scan>,
    is_right: impl Fn(&Scan) -> bool,
) -> Received<Scan> {
    match scan {
        Ok(scan) if is_right(&scan) => Received::Accepted(scan),
        Ok(_) => Received::Wrong,
        Err(error) => Received::Broken(error),
    }
}

#[derive(Clone, Copy)]
pub struct Blobs<'a> {
    /// containerd's root.
    pub root: &'a Path,
    pub sources: &'a [Arc<dyn LayerSource>],
    pub run: &'a Run,
}

impl Blobs<'_> {
    /// Calls `visit` with the position and the bytes of each of `copies`. A source can offer one
    /// blob again after `visit` has refused it.
    pub fn read_each<T: Send>(
        &self,
        copies: &[BlobCopy],
        visit: impl Fn(usize, Pass<'_>, &mut dyn Read) -> Result<Received<T>> + Sync,
    ) -> Result<Vec<Result<T, Unread>>> {
        let mut results: Vec<_> = copies.iter().map(|_| Err(Unread::Changed)).collect();
        let mut files = Vec::new();
        let mut asked = vec![(Vec::new(), Vec::new()); self.sources.len()];
        for (position, copy) in copies.iter().enumerate() {
            match copy {
                BlobCopy::Node { digest, size } => files.push((position, *digest, *size)),
                BlobCopy::Source { source, need } => {
                    let (positions, needs) = &mut asked[*source];
                    positions.push(position);
                    needs.push(Need::clone(need));
                }
            }
        }

        self.run.plan(files.iter().fold(0, |sum, (.., size)| sum.saturating_add(*size)));
        let size_of = |&(.., size): &(usize, Digest, u64)| size;
        let read =
            parallel::map_by_size(self.run, &files, size_of, |&(position, digest, _), threads| {
                let visit = |file: &mut dyn Read, size| {
                    visit(
                        position,
                        Pass { two_threads: threads > 1, ..Pass::new(self.run, size) },
                        file,
                    )
                };
                self.read_file(digest, visit)
            })?;
        for ((position, ..), received) in files.into_iter().zip(read) {
            results[position] = match received {
                Received::Accepted(value) => Ok(value),
                Received::Wrong => Err(Unread::Changed),
                Received::Broken(error) => Err(Unread::Failed(error)),
            };
        }

        for (source, (positions, needs)) in self.sources.iter().zip(asked) {
            let only = Blobs { sources: std::slice::from_ref(source), ..*self };
            let deliveries =
                only.fetch(&needs, |need, pass, bytes| visit(positions[need], pass, bytes))?;
            for (position, delivery) in positions.iter().zip(deliveries) {
                if let Delivery::From(_, value) = delivery {
                    results[*position] = Ok(value);
                }
            }
        }
        Ok(results)
    }

    /// Visits the node's blob `digest` as it is on the disk, or as it is in memory if that is wrong.
    fn read_file<T>(
        &self,
        digest: Digest,
        visit: impl Fn(&mut dyn Read, u64) -> Result<Received<T>>,
    ) -> Result<Received<T>> {
        let reading = self.run.reading();
        let (mut disk, size) = match content::open(self.root, digest) {
            Ok((file, size)) => (reading.stream(file, size), size),
            Err(error) => return Ok(Received::Broken(error)),
        };
        let received = visit(&mut disk, size)?;
        if disk.divergence().is_none() {
            return Ok(received);
        }
        let memory = || {
            content::open(self.root, digest).map(|(file, _)| reading.stream_from_memory(file, size))
        };
        if let Ok(mut file) = memory()
            && Pass::new(self.run, size).hash(&mut file)?.is_ok_and(|(found, _)| found == digest)
        {
            return Ok(received);
        }
        match memory() {
            Ok(mut file) => visit(&mut file, size),
            Err(error) => Ok(Received::Broken(error)),
        }
    }

    /// Asks the layer sources for `needs`, and calls `visit` with the position and the bytes of each offer.
    pub fn fetch<T: Send>(
        &self,
        needs: &[Need],
        visit: impl Fn(usize, Pass<'_>, &mut dyn Read) -> Result<Received<T>> + Sync,
    ) -> Result<Vec<Delivery<T>>> {
        source::fetch(self.sources, self.run, needs, |position, size, bytes| {
            // The source counts what it reads as progress.
            visit(position, Pass { metered: false, ..Pass::new(self.run, size) }, bytes)
        })
    }
}
