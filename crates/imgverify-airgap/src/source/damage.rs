//! Whether archives could still supply all their images. Only their bytes are judged: a node's
//! scan checks the images that it has taken from them.

use imgverify_engine::{
    Error, Platform, Result, Run,
    oci::image::{self, Problem},
    source::{Damage, DamageKind},
};

use crate::{
    catalog::Catalog,
    contents::Contents,
    envelope, findings,
    folder::{Inputs, Item, Role},
    inspect,
};

/// The first damage in each archive that has some, or cannot be read.
pub fn damage(inputs: &Inputs, run: &Run) -> Result<Vec<Damage>> {
    let mut all = Vec::new();
    for item in inputs.items.iter().filter(|item| item.role != Role::Stray) {
        match first_damage(item, run) {
            Ok(damage) => all.extend(damage),
            // k3s lets archives come and go while it runs.
            Err(_) if item.input.path().is_some_and(|path| path.symlink_metadata().is_err()) => {}
            Err(error @ (Error::Read { .. } | Error::Limit { .. } | Error::Input { .. })) => {
                all.push(Damage::new(DamageKind::Unread, item.input.name(), error.to_string()));
            }
            Err(error) => return Err(error),
        }
    }
    run.proceed()?;
    Ok(all)
}

fn first_damage(item: &Item, run: &Run) -> Result<Option<Damage>> {
    let name = item.input.name();
    let mut contents = Contents::read(&item.input, run, false)?;
    let platforms = run.platforms_or_host();
    let catalog = Catalog::read(item, &mut contents, &platforms, true)?;
    let envelope = &contents.envelope;
    if contents.is_damaged() && (catalog.entries.is_empty() || !envelope.is_harmless()) {
        let kind = match envelope.damage {
            None | Some(envelope::Damage::Cut { .. }) => DamageKind::Truncated,
            Some(_) => DamageKind::Corrupt,
        };
        return Ok(Some(Damage::new(kind, &name, findings::where_it_breaks(envelope, &name))));
    }
    if catalog.entries.is_empty() {
        let message = findings::not_image(&item.input, &contents);
        return Ok(Some(Damage::new(DamageKind::NotImage, name, message)));
    }
    let Some(problem) = first_bad_blob(&contents, &catalog, &platforms)? else { return Ok(None) };
    let message = format!("{name} is damaged: {}", findings::message_of(&problem, &contents));
    Ok(Some(Damage::new(DamageKind::Corrupt, name, message)))
}

fn first_bad_blob(
    contents: &Contents,
    catalog: &Catalog,
    platforms: &[Platform],
) -> Result<Option<Problem>> {
    for entry in &catalog.entries {
        for image in image::resolve(contents, &entry.target, platforms)? {
            let mut problems = image.problems.clone();
            problems.retain(|own| {
                matches!(own, Problem::Missing(_) | Problem::Corrupt(..))
                    || own.is_invalid_manifest()
            });
            problems.extend(image.blobs().filter_map(|blob| contents.blob(blob).1));
            for layer in &image.layers {
                if let Some(file) = contents.blob(&layer.blob).0 {
                    problems.extend(layer.check(&file.scan)?);
                }
            }
            if let Some(problem) = problems.into_iter().find(Problem::is_of_bytes) {
                return Ok(Some(problem));
            }
        }
    }
    Ok(inspect::unused_changed_blobs(contents, &Default::default()).into_iter().next())
}
