//! `export`: writes a node's images as an archive.

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::Path,
};

use imgverify::{Options, Verdict, file, text};

use crate::{Failure, args, node, output, progress::Bar, stop};

pub fn run(args: &args::Export) -> Result<Verdict, Failure> {
    let path = args.output.as_deref().filter(|path| *path != "-");
    let node = node::narrow(node::find(&args.place)?, &args.place);
    let node = args.images.iter().fold(node, imgverify::Node::image);
    node.enter_namespace()?;

    let options = args.cache.folder().into_iter().fold(Options::default(), Options::cache);
    let export = if let Some(path) = path.filter(|path| !file::is_special(path)) {
        // Only a file needs cleaning up, and a full pipe would keep a signal waiting.
        let options = options.cancel_with(stop::cancel_on_signal()?);
        Bar::unless(args.quiet, options, |options| node.export_to(options, path))?
    } else {
        let stream = stream(path)?;
        Bar::unless(args.quiet, options, |options| node.export(options, stream))?
    };

    export.new_digests.iter().for_each(output::warn);
    export.left_out.iter().for_each(output::warn);
    if let Some((path, made)) = path.zip(export.file.as_deref()).filter(|(path, made)| path != made)
    {
        output::warn(format!("kept {}; the new archive is {}", path.display(), made.display()));
    }
    if export.names.is_empty() {
        output::warn("found no whole image to export");
    } else if !args.quiet {
        output::warn(format!("exported {}", text::some_of(&export.names, 3)));
    }
    Ok(export.verdict())
}

/// The device or pipe `path`, or else the standard output.
fn stream(path: Option<&Path>) -> Result<File, Failure> {
    let stdout = || io::stdout().as_fd().try_clone_to_owned().map(File::from);
    let stream = path.map_or_else(stdout, File::create).map_err(|source| Failure::Write {
        path: path.unwrap_or(Path::new("the standard output")).into(),
        source,
    })?;
    if stream.is_terminal() { Err(Failure::ArchiveToTerminal) } else { Ok(stream) }
}
