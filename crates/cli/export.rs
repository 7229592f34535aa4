//! `export`: writes a node's images as an archive.

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use imgverify::{Options, Verdict, text};

use crate::{Failure, args, node, output, progress::Bar, stop};

pub fn run(args: &args::Export) -> Result<Verdict, Failure> {
    let path = args.output.as_deref().filter(|path| *path != "-");
    let unwritten = |source| {
        let path = path.unwrap_or(Path::new("the standard output")).into();
        Failure::Write { path, source }
    };
    let node = node::narrow(node::find(&args.place)?, &args.place);
    let node = args.images.iter().fold(node, imgverify::Node::image);
    node.enter_namespace()?;

    // An image can hold secrets, so a new file is private.
    let (archive, unnamed) = match path {
        None => (io::stdout().as_fd().try_clone_to_owned().map(File::from), None),
        Some(path) if output::is_special(path) => (File::create(path), None),
        Some(path) => {
            let file = output::beside(path, output::PRIVATE).map_err(unwritten)?;
            (file.as_file().try_clone(), Some(file))
        }
    };
    let archive = archive.map_err(unwritten)?;
    if archive.is_terminal() {
        return Err(Failure::ArchiveToTerminal);
    }
    let mut options = args.cache.folder().into_iter().fold(Options::default(), Options::cache);
    // Only a file needs cleaning up, and a full pipe would keep a signal waiting.
    if unnamed.is_some() {
        options = options.cancel_with(stop::cancel_on_signal()?);
    }
    let export = Bar::unless(args.quiet, options, |options| node.export(options, archive))?;

    export.new_digests.iter().for_each(output::warn);
    export.left_out.iter().for_each(output::warn);
    if export.names.is_empty() {
        output::warn("found no whole image to export");
        return Ok(export.verdict());
    }
    if let (Some(file), Some(path)) = (unnamed, path) {
        output::put_in_place(file, &place(path, export.verdict())).map_err(unwritten)?;
    }
    if !args.quiet {
        output::warn(format!("exported {}", text::some_of(&export.names, 3)));
    }
    Ok(export.verdict())
}

/// An earlier archive may have the last copy of what this one lacks.
fn place(path: &Path, verdict: Verdict) -> PathBuf {
    let mut place = path.to_owned();
    while verdict != Verdict::Ok && place.metadata().is_ok_and(|old| old.len() > 0) {
        place.as_mut_os_string().push(".partial");
    }
    if place != path {
        output::warn(format!("kept {}; the new archive is {}", path.display(), place.display()));
    }
    place
}
