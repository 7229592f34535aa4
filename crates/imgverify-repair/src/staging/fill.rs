//! Writes the good bytes to staging folders, and proves them, before anything is replaced.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    os::fd::AsFd,
};

use imgverify_core::evidence::blobs::{BlobCopy, Blobs};
use imgverify_engine::{
    Digest, Error, Result, Run,
    layer::{Compression, Source, codec},
    oci::digest::Hasher,
    rootfs::tree::EntryId,
    run::{error, parallel},
    source::Received,
};

use super::{
    Staging,
    extract::{Body, Jobs, extract},
};
use crate::{
    apply::write,
    plan::work::{BlobJob, BlobSource, FileCopy, SnapshotJob},
};

/// About how many files a folder in the staging folder has.
const FILES_IN_FOLDER: u64 = 64;

/// The name under which the bytes of `entry` are staged for `job`. Many files are spread over
/// folders, because ext4 adds a name to a small directory faster than to a large one.
pub(crate) fn body_name(job: &SnapshotJob, entry: EntryId) -> Vec<u8> {
    let EntryId { layer, index } = entry;
    if !job.is_large() {
        return format!("{}-{layer}-{index}", job.id).into();
    }
    let folders = job.changes.len() as u64 / FILES_IN_FOLDER;
    let entries = job.tree.layers[usize::from(layer)].count();
    let folder = u64::from(index) * folders / u64::from(entries).max(folders * FILES_IN_FOLDER);
    format!("{}-{layer}-{folder}/{index}", job.id).into()
}

/// Stages every file that `jobs` restore. Each layer is read once.
pub(crate) fn bodies(blobs: Blobs<'_>, jobs: Jobs<'_>) -> Result<()> {
    let mut layers: BTreeMap<&BlobCopy, Vec<Body>> = BTreeMap::new();
    for (position, (job, staging)) in jobs.iter().enumerate() {
        for entry in job.bodies() {
            if let Some(copy) = job.files.get(&entry) {
                let size = job.tree.entry(entry).size;
                single_file(blobs.run, copy, size, staging, &body_name(job, entry))?;
            } else if let Some(copy) = job.copies.get(&entry.layer) {
                layers.entry(copy).or_default().push(Body { entry, job: position });
            }
        }
    }
    let copies: Vec<BlobCopy> = layers.keys().copied().cloned().collect();
    let mut wanted: Vec<_> = layers.into_values().collect();
    for bodies in &mut wanted {
        bodies.sort_unstable_by_key(|body| body.entry.index);
    }

    let results = blobs.read_each(&copies, |position, pass, bytes| {
        let bodies = &wanted[position];
        let scan = extract(pass, bytes, jobs, bodies)?;
        let received = copies[position].accept(scan).map(drop);
        if !matches!(received, Received::Accepted(())) {
            for body in bodies {
                let (staging, name) = body.place(jobs);
                discard(staging, &name)?;
            }
        }
        Ok(received)
    })?;
    for (copy, result) in copies.iter().zip(results) {
        if result.is_err() {
            return Err(changed(blobs, copy));
        }
    }
    Ok(())
}

/// Stages a file of another store. The bytes that are hashed are the ones that are written.
fn single_file(
    run: &Run,
    copy: &FileCopy,
    size: u64,
    staging: &Staging,
    name: &[u8],
) -> Result<()> {
    let unwritten = |source: io::Error| error::writing(&staging.path)(source);
    let mut staged = staging.create_file(name).map_err(unwritten)?;
    let FileCopy::Found { file, hash, source } = copy else { return Ok(()) };
    let file = file.open().map_err(error::reading(source))?;
    let mut input = BufReader::with_capacity(1 << 18, run.reading().stream(&file, size).take(size));
    let mut hasher = blake3::Hasher::new();
    while let chunk @ [_, ..] = input.fill_buf().map_err(error::reading(source))? {
        run.proceed()?;
        hasher.update(chunk);
        staged.write_all(chunk).map_err(unwritten)?;
        let size = chunk.len();
        input.consume(size);
    }
    if hasher.finalize() != *hash {
        return Err(error::source_changed(source.clone()));
    }
    // containerd gave it the time in its layer, which a file list does not have.
    let modified =
        file.metadata().and_then(|own| own.modified()).map_err(error::reading(source))?;
    staged.set_modified(modified).map_err(unwritten)
}

/// Stages each blob under its hex digest.
pub(crate) fn blobs(blobs: Blobs<'_>, jobs: &[BlobJob], staging: &Staging) -> Result<()> {
    for job in jobs {
        let store = |bytes: &mut dyn Read| store_blob(blobs.run, staging, job.digest, bytes);
        let (copy, decompresses) = match &job.source {
            BlobSource::Document(bytes) => {
                store(&mut &bytes[..])?;
                continue;
            }
            BlobSource::Copy(copy) => (copy, false),
            BlobSource::Decompress(copy) => (copy, true),
        };
        let results = blobs.read_each(std::slice::from_ref(copy), |_, _, bytes| {
            if !decompresses {
                return store(bytes);
            }
            let mut head = Vec::new();
            if let Err(error) = bytes.take(8).read_to_end(&mut head) {
                return Ok(Received::Broken(error));
            }
            let mut input = BufReader::new(head.chain(bytes));
            match Compression::sniff(&head) {
                Compression::Gzip => store(&mut codec::gzip(input)),
                Compression::Zstd => {
                    store(&mut codec::Zstd::new(input, &mut 0).map_err(parallel::internal)?)
                }
                _ => store(&mut input),
            }
        })?;
        if !matches!(results[..], [Ok(())]) {
            return Err(changed(blobs, copy));
        }
    }
    Ok(())
}

/// Keeps `bytes` only if they have `digest`.
fn store_blob(
    run: &Run,
    staging: &Staging,
    digest: Digest,
    bytes: &mut dyn Read,
) -> Result<Received<()>> {
    let name = digest.hex();
    let mut source = Source::new(bytes, run);
    source.hasher = Some(Hasher::default());
    let written = write::create_file(&staging.folder, name.as_bytes()).and_then(|file| {
        let mut file = io::BufWriter::with_capacity(1 << 18, file);
        io::copy(&mut source, &mut file)?;
        file.flush()
    });
    run.proceed()?;
    // The copy also fails if the source does.
    if source.failure.is_none() {
        written.map_err(error::writing(&staging.path))?;
    }
    if source.finish().is_ok_and(|found| found == Some(digest)) {
        return Ok(Received::Accepted(()));
    }
    discard(staging, name.as_bytes())?;
    Ok(Received::Wrong)
}

/// Removes what was staged from wrong bytes, because a source may offer another copy.
fn discard(staging: &Staging, name: &[u8]) -> Result<()> {
    write::remove_tree(staging.folder.as_fd(), name).map_err(error::writing(&staging.path))
}

fn changed(blobs: Blobs<'_>, copy: &BlobCopy) -> Error {
    let origin = match copy {
        BlobCopy::Node { digest, .. } => format!("the blob {digest}"),
        BlobCopy::Source { source, .. } => blobs.sources[*source].describe(),
    };
    error::source_changed(origin)
}
