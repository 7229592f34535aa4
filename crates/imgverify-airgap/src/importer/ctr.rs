//! `ctr images import`. Release 2 uses the transfer service, unless it is given `--local`.
//!
//! What 1.6, 1.7 and 2 with `--local` all refuse is an error, although 2 alone takes it.

use imgverify_engine::{
    Platform, Result, Severity,
    layer::Compression,
    oci::image::{self, Artifact, Descriptor, Store},
    report::{Draft, command::Command},
};

use super::refused;
use crate::{input::Input, remedy};

pub fn refusal(input: &Input, compression: Compression) -> Option<Draft> {
    let name = input.name();
    let draft = match compression {
        Compression::None => return None,
        Compression::Gzip | Compression::Zstd => refused(format!(
            "{name} is {compression}, which only ctr 2 imports, and not with --local"
        )),
        _ => refused(format!("{name} is {compression}, which ctr does not decompress")),
    };
    let fix = remedy::import_decompressed(input, compression);
    Some(draft.symptom("archive/tar: invalid tar header").fix(fix))
}

/// ctr opens every entry that the machine accepts, not only the best, and needs them all.
pub fn sparse_index(
    input: &Input,
    store: &dyn Store,
    target: &Descriptor,
    wanted: &[Platform],
) -> Result<Option<Draft>> {
    let Some(absent) = image::first_absent(store, target, wanted)? else { return Ok(None) };
    let platform = absent.platform();
    let entry = match &platform {
        Some(platform) => format!("{platform}, which this machine also accepts"),
        None => "an entry with no platform".into(),
    };
    let draft =
        refused(format!("{} lacks a manifest that an index lists for {entry}", input.name()))
            .symptom(format!("content digest {}: not found", absent.digest));
    let is_only_compatible = platform.is_some_and(|platform| !wanted.contains(&platform));
    let ([machine], true) = (wanted, is_only_compatible) else {
        return Ok(Some(draft.fix("pull the image with --all-platforms, and save it again")));
    };
    let import = Command::new("ctr -n k8s.io images import --platform").arg(machine.to_string());
    let import = match input.path() {
        Some(file) => import.path(file),
        None => import.literal("-"),
    };
    Ok(Some(draft.cause("ctr 1.6, 1.7 and 2 --local fail on it; ctr 2 alone does not").fix(import)))
}

/// ctr stores everything, and then tries to unpack each name in turn.
pub fn artifact(input: &Input, name: &str, artifact: Artifact) -> Draft {
    let (versions, severity) = match artifact {
        Artifact::OwnTypes => ("ctr 1.6 fails", Severity::Warning),
        Artifact::ImageTypes => ("ctr 1.6, 1.7 and 2 --local fail", Severity::Error),
    };
    refused(format!("{name} in {} is an artifact, and {versions} to unpack it", input.name()))
        .severity(severity)
        .cause("the images are stored even so, but the command fails")
        .symptom("mismatched image rootfs and manifest layers")
        .fix("import it with --no-unpack, or leave the artifacts out")
}
