//! Writes the wanted files of one layer to the staging folders, as the layer streams past.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    mem,
    sync::mpsc::{self, SyncSender},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use imgverify_engine::{
    Error, Result,
    layer::{Bodies, Pass, Requests, Scan, tar::Header},
    rootfs::tree::EntryId,
    run::{error, parallel},
};

use super::{Staging, fill::body_name};
use crate::plan::work::SnapshotJob;

/// A file of up to this size is written in one piece, when it is finished.
const MOST_HELD: usize = 64 << 10;
/// The files that are handed to another thread at once. Each holds a descriptor.
const GROUP_SIZE: usize = 8;

pub(super) type Jobs<'a> = &'a [(&'a SnapshotJob, &'a Staging)];

/// One file to stage: the bytes of `entry`, for the job at this position.
#[derive(Clone, Copy)]
pub(super) struct Body {
    pub(super) entry: EntryId,
    pub(super) job: usize,
}

impl Body {
    pub(super) fn place<'a>(self, jobs: Jobs<'a>) -> (&'a Staging, Vec<u8>) {
        let (job, staging) = jobs[self.job];
        (staging, body_name(job, self.entry))
    }

    fn create(self, jobs: Jobs<'_>) -> io::Result<File> {
        let (staging, name) = self.place(jobs);
        staging.create_file(&name)
    }

    fn unwritten(self, jobs: Jobs<'_>, error: io::Error) -> Error {
        let (_, staging) = jobs[self.job];
        error::writing(&staging.path)(error)
    }
}

/// One entry of the layer that is wanted.
struct Wanted<'a> {
    bodies: &'a [Body],
    /// Python, for one, compares a source file's time with that in its cache.
    modified: SystemTime,
    /// Its first copy, from which the others are made.
    file: File,
    /// What has not been written to that yet.
    held: Vec<u8>,
}

impl Wanted<'_> {
    fn add(&mut self, chunk: &[u8]) -> io::Result<()> {
        if self.held.len() + chunk.len() <= MOST_HELD {
            self.held.extend_from_slice(chunk);
            return Ok(());
        }
        self.file.write_all(&mem::take(&mut self.held))?;
        self.file.write_all(chunk)
    }

    fn finish(mut self, jobs: Jobs<'_>) -> Result<()> {
        let mut finish = || {
            self.file.write_all(&self.held)?;
            for body in &self.bodies[1..] {
                let mut copy = body.create(jobs)?;
                self.file.rewind()?;
                io::copy(&mut self.file, &mut copy)?;
                copy.set_modified(self.modified)?;
            }
            self.file.set_modified(self.modified)
        };
        finish().map_err(|error| self.bodies[0].unwritten(jobs, error))
    }
}

/// Makes `pass` over a layer, and stages `bodies`, which are sorted by the entry's index.
///
/// Making a small file costs more than decoding it. So if the pass has two threads, one creates the
/// files and another fills them. They then still lie on the disk in the order of the layer.
pub(super) fn extract(
    pass: Pass<'_>,
    layer: &mut dyn Read,
    jobs: Jobs<'_>,
    bodies: &[Body],
) -> Result<io::Result<Scan>> {
    let (sender, groups) = mpsc::sync_channel(0);
    let fill = move || groups.into_iter().try_for_each(|group| finish(group, jobs));
    let create = move || {
        let filler = pass.two_threads.then_some(sender);
        let mut extractor =
            Extractor { jobs, bodies, filler, current: None, group: Vec::new(), failure: None };
        // The scan has filled the cache, which a pass with requests leaves alone.
        let requests = Requests::default();
        let scan = Pass { keeps: false, requests: Some(&requests), ..pass }
            .scan(layer, Some(&mut extractor))?;
        extractor.hand_over();
        extractor.failure.map_or(Ok(scan), Err)
    };
    if !pass.two_threads {
        return create();
    }
    let (filled, scan) = parallel::both(pass.run, fill, create)?;
    filled.and(scan)
}

fn finish(group: Vec<Wanted<'_>>, jobs: Jobs<'_>) -> Result<()> {
    group.into_iter().try_for_each(|file| file.finish(jobs))
}

struct Extractor<'a> {
    jobs: Jobs<'a>,
    bodies: &'a [Body],
    /// The way to the thread that finishes files, if there is one.
    filler: Option<SyncSender<Vec<Wanted<'a>>>>,
    current: Option<Wanted<'a>>,
    /// The files that have ended, and are yet to be finished.
    group: Vec<Wanted<'a>>,
    failure: Option<Error>,
}

impl Extractor<'_> {
    fn hand_over(&mut self) {
        let group = mem::take(&mut self.group);
        if let Some(filler) = &self.filler {
            if filler.send(group).is_err() {
                // It has failed, and its own error is the one to report.
                self.bodies = &[];
            }
        } else if let Err(error) = finish(group, self.jobs) {
            self.failure.get_or_insert(error);
        }
    }
}

impl Bodies for Extractor<'_> {
    fn begin(&mut self, index: u32, _: &[u8], header: &Header) {
        let start = self.bodies.partition_point(|body| body.entry.index < index);
        let end = self.bodies.partition_point(|body| body.entry.index <= index);
        let bodies = &self.bodies[start..end];
        if bodies.is_empty() || self.failure.is_some() {
            return;
        }
        let modified =
            UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime)).unwrap_or(UNIX_EPOCH);
        match bodies[0].create(self.jobs) {
            Ok(file) => self.current = Some(Wanted { bodies, modified, file, held: Vec::new() }),
            Err(error) => self.failure = Some(bodies[0].unwritten(self.jobs, error)),
        }
    }

    fn chunk(&mut self, bytes: &[u8]) {
        let Some(current) = &mut self.current else { return };
        if let Err(error) = current.add(bytes) {
            self.failure = Some(current.bodies[0].unwritten(self.jobs, error));
            self.current = None;
        }
    }

    fn end(&mut self) {
        self.group.extend(self.current.take());
        if self.filler.is_none() || self.group.len() == GROUP_SIZE {
            self.hand_over();
        }
    }
}
