//! Writes the wanted files of one layer to the staging folders, as the layer streams past.

use std::{
    fs::File,
    io::{self, Seek, Write},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use imgverify_engine::{
    Error, Result, Run,
    layer::{Bodies, Pass, tar::Header},
    rootfs::tree::EntryId,
    run::{error, parallel},
};

use super::{Staging, fill::body_name};
use crate::{apply::write, plan::work::SnapshotJob};

/// Making a small file costs more than decoding it, so these are held back for two threads to make.
const LARGEST_HELD: u64 = 64 << 10;
const MOST_HELD: usize = 1024;
const MOST_HELD_BYTES: u64 = 2 << 20;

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
        (staging, body_name(job.id, self.entry))
    }

    fn create(self, jobs: Jobs<'_>) -> io::Result<File> {
        let (staging, name) = self.place(jobs);
        write::create_file(&staging.folder, &name)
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
    bytes: Bytes,
}

enum Bytes {
    /// In its first copy, from which the others are made.
    Staged(File),
    Held(Vec<u8>),
}

impl Wanted<'_> {
    /// Makes the copies that are still lacking.
    fn finish(&self, jobs: Jobs<'_>) -> Result<()> {
        for (position, body) in self.bodies.iter().enumerate() {
            let stage = || match &self.bytes {
                Bytes::Staged(first) if position == 0 => first.set_modified(self.modified),
                Bytes::Staged(first) => {
                    let (mut first, mut copy) = (first, body.create(jobs)?);
                    first.rewind()?;
                    io::copy(&mut first, &mut copy)?;
                    copy.set_modified(self.modified)
                }
                Bytes::Held(bytes) => {
                    let mut copy = body.create(jobs)?;
                    copy.write_all(bytes)?;
                    copy.set_modified(self.modified)
                }
            };
            stage().map_err(|error| body.unwritten(jobs, error))?;
        }
        Ok(())
    }
}

pub(super) struct Extractor<'a> {
    run: &'a Run,
    jobs: Jobs<'a>,
    /// Sorted by the entry's index.
    bodies: &'a [Body],
    two_threads: bool,
    current: Option<Wanted<'a>>,
    /// Small files that are yet to be made, and their bytes in all.
    held: Vec<Wanted<'a>>,
    held_bytes: u64,
    failure: Option<Error>,
}

impl<'a> Extractor<'a> {
    pub(super) fn new(pass: Pass<'a>, jobs: Jobs<'a>, bodies: &'a [Body]) -> Self {
        Self {
            run: pass.run,
            jobs,
            bodies,
            two_threads: pass.two_threads,
            current: None,
            held: Vec::new(),
            held_bytes: 0,
            failure: None,
        }
    }

    pub(super) fn finish(mut self) -> Result<()> {
        match self.failure.take() {
            Some(failure) => Err(failure),
            None => self.stage_held(),
        }
    }

    fn stage_held(&mut self) -> Result<()> {
        let (jobs, held) = (self.jobs, std::mem::take(&mut self.held));
        self.held_bytes = 0;
        let stage = |files: &[Wanted<'_>]| files.iter().try_for_each(|file| file.finish(jobs));
        if !self.two_threads || held.len() < 2 {
            return stage(&held);
        }
        let (first, second) = held.split_at(held.len() / 2);
        let (first, second) = parallel::both(self.run, || stage(first), || stage(second))?;
        first.and(second)
    }

    fn add(&mut self, file: Wanted<'a>) -> Result<()> {
        let Bytes::Held(bytes) = &file.bytes else { return file.finish(self.jobs) };
        self.held_bytes += bytes.len() as u64;
        self.held.push(file);
        if self.held.len() < MOST_HELD && self.held_bytes < MOST_HELD_BYTES {
            return Ok(());
        }
        self.stage_held()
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
        let bytes = if header.size <= LARGEST_HELD {
            Ok(Bytes::Held(Vec::with_capacity(header.size as usize)))
        } else {
            bodies[0].create(self.jobs).map(Bytes::Staged)
        };
        match bytes {
            Ok(bytes) => self.current = Some(Wanted { bodies, modified, bytes }),
            Err(error) => self.failure = Some(bodies[0].unwritten(self.jobs, error)),
        }
    }

    fn chunk(&mut self, chunk: &[u8]) {
        let Some(current) = &mut self.current else { return };
        match &mut current.bytes {
            Bytes::Held(bytes) => bytes.extend_from_slice(chunk),
            Bytes::Staged(file) => {
                if let Err(error) = file.write_all(chunk) {
                    self.failure = Some(current.bodies[0].unwritten(self.jobs, error));
                    self.current = None;
                }
            }
        }
    }

    fn end(&mut self) {
        if let Some(file) = self.current.take() {
            self.failure = self.add(file).err();
        }
    }
}
