//! `airgap`: verifies archives.

use std::path::Path;

use imgverify::{Checksums, Preflight, Verdict};

use crate::{Failure, args, inputs, node, output::Output, progress::Bar};

pub fn run(args: &args::Airgap, output: &Output) -> Result<Verdict, Failure> {
    let options = inputs::options(&args.common)?;
    let mut archive = inputs::archives(&args.paths)?.direct(!args.common.no_direct);
    if let Some(importer) = args.importer {
        archive = archive.importer(importer);
    }
    if let Some(host) = &args.default_registry {
        archive = archive.default_registry(host);
    }
    if let Some(list) = &args.checksums {
        archive = archive.checksums(checksums(list)?);
    }
    if let Some(count) = args.subids {
        archive = archive.subids(count);
    }
    for path in &args.manifests {
        archive = archive.manifests(inputs::manifests(path)?);
    }
    if !args.node {
        return output.write(&Bar::show(output, options, |options| archive.verify(options))?);
    }
    let node = node::narrow(node::find(&args.place)?, &args.place).direct(!args.common.no_direct);
    node.enter_namespace()?;
    let preflight = Preflight::new(archive, node::with_images_folder(node)?)
        .discard_unpacked_layers(args.discard_unpacked_layers);
    output.write(&Bar::show(output, options, |options| preflight.verify(options))?)
}

/// The list in the file `argument`. If there is no such file, it may be a hash itself.
fn checksums(argument: &Path) -> imgverify::Result<Checksums> {
    if !argument.exists()
        && let Ok(list) = Checksums::parse("--checksums", &argument.to_string_lossy())
    {
        return Ok(list);
    }
    Checksums::read(argument)
}
