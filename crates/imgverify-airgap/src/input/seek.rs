//! Reads the members of a folder or a plain tar side by side.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::atomic::AtomicBool,
};

use imgverify_engine::{
    Limit, Result, Run,
    layer::{
        Pass,
        tar::{self, EntryType},
    },
    run::{error, limit, parallel},
};

use super::{
    member::{Body, Member, Place, Reading, Tally, tar_follows},
    slice::{Opened, Slice},
};

/// Where a member's bytes are.
struct Extent<'a> {
    /// The file that holds them.
    path: PathBuf,
    /// That file, if it is open already.
    open: Option<&'a Opened<'a>>,
    offset: u64,
    size: u64,
}

/// Reads a sound, plain tar. Anything else is left for the streaming reader to describe.
pub fn read_plain_tar<T: Send>(
    file: &Opened<'_>,
    reading: &Reading<'_, T>,
) -> Result<Option<Vec<Member<T>>>> {
    let Some(members) = list_plain_tar(file, reading.run) else { return Ok(None) };
    visit_all(members, reading, file.diverged).map(Some)
}

fn list_plain_tar<'a>(file: &'a Opened<'a>, run: &Run) -> Option<Vec<Member<Extent<'a>>>> {
    let (path, size) = (file.name, file.size);
    let mut reader = tar::Reader::new(
        BufReader::with_capacity(4096, file.slice(run, 0, size).ok()?.in_small_parts()),
        size,
    );
    let (mut members, mut tally) = (Vec::new(), Tally::default());
    while let Some(header) = reader.next_header().ok()? {
        if header.sparse || tally.add(&header).is_err() {
            return None;
        }
        let offset = reader.offset();
        let extent = Extent { path: path.into(), open: Some(file), offset, size: header.size };
        reader.skip_body(skip).ok()?;
        let is_file = header.kind == EntryType::Regular;
        members.push(Member::new(header, is_file.then_some(extent)));
    }
    let sound = reader.saw_end_marker() && !tar_follows(&mut reader.into_inner());
    (sound && !members.is_empty()).then_some(members)
}

fn skip(input: &mut BufReader<Slice<'_>>, size: u64) -> io::Result<()> {
    let buffered = size.min(input.buffer().len() as u64);
    input.consume(buffered as usize);
    input.get_mut().skip(size - buffered);
    Ok(())
}

/// Reads the files of a folder as members. Links are not followed, so nothing outside it is read.
pub fn read_folder<T: Send>(
    folder: &Path,
    reading: &Reading<'_, T>,
    diverged: &AtomicBool,
) -> Result<Vec<Member<T>>> {
    let mut members = Vec::new();
    for entry in walkdir::WalkDir::new(folder).min_depth(1).max_open(16).sort_by_file_name() {
        let entry = entry.map_err(error::reading(folder))?;
        limit::check(Limit::Members, members.len() as u64 + 1)
            .map_err(|limit| error::past_limit(limit, folder.display()))?;
        let path = entry.path();
        let body = if entry.file_type().is_file() {
            let size = entry.metadata().map_err(error::reading(path))?.len();
            Body::File(Extent { path: path.into(), open: None, offset: 0, size })
        } else if entry.file_type().is_symlink() {
            let target = path.read_link().map_err(error::reading(path))?;
            Body::Symlink(target.as_os_str().as_bytes().into())
        } else {
            Body::Other
        };
        members.push(Member { name: entry.relative_path().as_os_str().as_bytes().into(), body });
    }
    visit_all(members, reading, diverged)
}

fn visit_all<T: Send>(
    members: Vec<Member<Extent<'_>>>,
    reading: &Reading<'_, T>,
    diverged: &AtomicBool,
) -> Result<Vec<Member<T>>> {
    let run = reading.run;
    let mut files = Vec::new();
    for (position, member) in members.iter().enumerate() {
        if let Some(extent) = member.file() {
            files.push((Place { position, name: &member.name }, extent));
        }
    }
    run.plan(files.iter().fold(0, |sum, (_, extent)| extent.size.saturating_add(sum)));
    let size_of = |(_, extent): &(Place<'_>, &Extent<'_>)| extent.size;
    let results = parallel::map_by_size(run, &files, size_of, |(place, extent), threads| {
        let opened;
        let file = match extent.open {
            Some(file) => file,
            None => {
                opened = Opened::file(&extent.path, diverged)?;
                &opened
            }
        };
        let pass = Pass { two_threads: threads > 1, ..Pass::new(run, extent.size) };
        let mut body = file.slice(run, extent.offset, extent.size)?;
        let result = (reading.visit)(*place, pass, &mut body)?;
        Ok((place.position, result.map_err(error::reading(&extent.path))?))
    })?;

    let mut results: HashMap<usize, T> = results.into_iter().collect();
    let mut visited = Vec::new();
    for (position, Member { name, body }) in members.into_iter().enumerate() {
        let body = match body {
            Body::File(_) => results.remove(&position).map_or(Body::Other, Body::File),
            Body::Symlink(target) => Body::Symlink(target),
            Body::HardLink(target) => Body::HardLink(target),
            Body::Other => Body::Other,
        };
        visited.push(Member { name, body });
    }
    Ok(visited)
}
