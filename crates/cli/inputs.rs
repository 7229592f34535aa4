//! Turns the arguments that several commands share into the library's values.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use imgverify::{Archive, ImageList, Manifests, Options};

use crate::{Failure, args};

pub fn options(args: &args::Common) -> Result<Options, Failure> {
    let mut options = args.platform.iter().cloned().fold(Options::default(), Options::platform);
    if let Some(jobs) = args.jobs {
        options = options.jobs(jobs.get());
    }
    if let Some(folder) = args.cache.folder() {
        options = options.cache(folder);
    }
    for list in &args.expect {
        options = options.expect(ImageList::read(list)?);
    }
    Ok(args.with_severities(options))
}

pub fn archives(paths: &[PathBuf]) -> Result<Archive, Failure> {
    paths.iter().try_fold(Archive::default(), |all, path| match path == Path::new("-") {
        true if io::stdin().is_terminal() => Err(Failure::Terminal),
        true => Ok(all.and(Archive::from_reader(io::stdin()))),
        false => Ok(all.and(Archive::open(path)?)),
    })
}

pub fn manifests(path: &Path) -> imgverify::Result<Manifests> {
    Manifests::read(if path == "-" { Path::new("/dev/stdin") } else { path })
}
