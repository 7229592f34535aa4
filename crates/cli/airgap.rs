//! `airgap`: verifies archives.

use std::path::Path;

use imgverify::{Checksums, Manifests, Verdict};

use crate::{Failure, args, inputs, output::Output, progress::Bar, render::Outcome};

pub fn run(args: &args::Airgap, output: &Output) -> Result<Verdict, Failure> {
    let options = inputs::options(&args.common)?;
    let mut archive = inputs::archives(&args.paths)?.importer(args.importer);
    if let Some(list) = &args.checksums {
        archive = archive.checksums(Checksums::read(list)?);
    }
    if let Some(count) = args.subids {
        archive = archive.subids(count);
    }
    for path in &args.manifests {
        archive = archive.manifests(Manifests::read(if path == "-" {
            Path::new("/dev/stdin")
        } else {
            path
        })?);
    }
    let report = Bar::show(output, options, |options| archive.verify(options))?;
    output.write(Outcome::Report(&report))
}
