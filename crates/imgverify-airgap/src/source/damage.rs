//! Whether archives could still supply all their images. Only their bytes are judged: a node's
//! scan checks the images that it has taken from them.

use imgverify_engine::{
    Code, Error, Platform, Result, Run,
    oci::image::{self, Problem},
    report::{Draft, Origin},
};

use crate::{
    catalog::Catalog,
    contents::Contents,
    findings,
    folder::{Found, Item, Role},
    identify, inspect,
};

/// One finding for each archive that is damaged, or cannot be read.
pub fn damage(found: &Found, run: &Run) -> Result<Vec<Draft>> {
    let mut findings = Vec::new();
    for item in found.items.iter().filter(|item| item.role != Role::Stray) {
        let name = item.input.name();
        let draft = match first_fault(item, run) {
            Ok(None) => continue,
            Ok(Some(fault)) => word(fault, &name),
            // k3s lets archives come and go while it runs.
            Err(_) if item.input.path().is_some_and(|path| path.symlink_metadata().is_err()) => {
                continue;
            }
            Err(error @ (Error::Read { .. } | Error::Limit { .. } | Error::Input { .. })) => {
                Draft::new(Code::Unverified, format!("the archive {name} was not checked"))
                    .cause(error)
            }
            Err(error) => return Err(error),
        };
        findings.push(draft.location(name));
    }
    run.proceed()?;
    Ok(findings)
}

fn first_fault(item: &Item, run: &Run) -> Result<Option<Draft>> {
    let mut contents = Contents::read(&item.input, run, false)?;
    let mut platforms = run.platforms().to_vec();
    if platforms.is_empty() {
        platforms.push(Platform::host());
    }
    let catalog = Catalog::read(item, &mut contents, &platforms, true)?;
    let damage = inspect::damage_finding(&item.input.name(), &contents);
    if catalog.entries.is_empty() {
        return Ok(Some(damage.unwrap_or_else(|| identify::not_image(&item.input, &contents))));
    }
    if damage.is_some() && !contents.envelope.is_harmless() {
        return Ok(damage);
    }
    let word = |fault| findings::of_image(&fault, &crate::outcome::Part::Wanted, &contents);
    for entry in &catalog.entries {
        for image in image::resolve(&contents, &entry.target, &platforms)? {
            let mut faults = image.problems.clone();
            faults.retain(|fault| {
                matches!(fault, Problem::Missing(_) | Problem::Corrupt(..))
                    || fault.is_invalid_manifest()
            });
            faults.extend(image.blobs().filter_map(|blob| contents.blob(blob).1));
            for layer in &image.layers {
                if let Some(file) = contents.blob(&layer.blob).0 {
                    faults.extend(layer.check(&file.scan)?);
                }
            }
            if let Some(fault) = faults.into_iter().find(Problem::is_of_bytes) {
                return Ok(Some(word(fault)));
            }
        }
    }
    Ok(inspect::unused_changed_blobs(&contents, &Default::default()).into_iter().next().map(word))
}

/// The finding is of the file, and says nothing against the node's own copy of a blob.
fn word(Draft(fault): Draft, name: &str) -> Draft {
    let draft = match fault.code {
        Code::ArchiveTruncated | Code::ArchiveCorrupt | Code::ArchiveNotImage => {
            Draft::new(fault.code, fault.message)
        }
        _ => Draft::new(Code::ArchiveCorrupt, format!("{name} is damaged: {}", fault.message)),
    };
    draft
        .origin(Origin::Node)
        .cause("this node imports its images from that file, and mends them from it")
        .fix("copy it here again; until then remove no image, as the node may have the last copy")
}
