//! `registry`: verifies the images in a registry or a mirror.

use imgverify::{Registry, Verdict};

use crate::{Failure, args, inputs, output::Output, progress::Bar};

pub fn run(args: &args::Registry, output: &Output) -> Result<Verdict, Failure> {
    let options = inputs::options(&args.common)?;
    let mut registry = Registry::new(args.access.config()?).quick(args.quick);
    for image in &args.images {
        registry = registry.image(image);
    }
    for path in &args.manifests {
        registry = registry.manifests(inputs::manifests(path)?);
    }
    if let Some(count) = args.subids {
        registry = registry.subids(count);
    }
    let report = Bar::show(output, options, |options| registry.verify(options))?;
    output.write(&report)
}
