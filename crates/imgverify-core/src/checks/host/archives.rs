//! The archives that a node keeps its images in, as in the images folder of k3s.
//!
//! A full scan reads them whole. Any other run gets from the cache what that scan has found.

use imgverify_engine::{
    Digest, Result,
    cache::{Cache, Key},
    source::{self, Damage, LayerSource},
};

use super::findings::HostProblem;
use crate::evidence::context::Context;

/// What the last reading of a source found.
struct Record {
    version: Vec<u8>,
    damaged: Vec<Damage>,
}

pub(crate) fn check(context: &Context<'_>) -> Result<Vec<HostProblem>> {
    let scope = &context.inventory.scope;
    let mut damaged = Vec::new();
    if !scope.some_images {
        for source in &context.settings.own_archives {
            damaged.extend(damage(context, &**source)?);
        }
    }
    Ok(damaged.into_iter().map(HostProblem::Archive).collect())
}

fn damage(context: &Context<'_>, source: &dyn LayerSource) -> Result<Vec<Damage>> {
    let (scope, cache) = (&context.inventory.scope, context.run.cache());
    let key = Key::Archives(Digest::of(source.describe().as_bytes()));
    let version = source.version().unwrap_or_default();
    let known = cache.and_then(|cache| load(cache, key)).filter(|known| !known.damaged.is_empty());
    let was_damaged = known.is_some();
    if scope.quick || scope.only_new || context.settings.is_repair {
        match known {
            Some(known) if known.version == version => return Ok(known.damaged),
            // Some have been replaced, which may have mended them.
            Some(_) if !scope.quick => {}
            _ => return Ok(Vec::new()),
        }
    }

    let damaged = source.damage(&source::empty_request(context.run))?;
    if let Some(cache) = cache
        && (was_damaged || !damaged.is_empty())
    {
        cache.write(key, |out| {
            out.bytes(&version)?;
            out.bytes(&serde_json::to_vec(&damaged)?)
        });
        cache.sync();
    }
    Ok(damaged)
}

fn load(cache: &Cache, key: Key) -> Option<Record> {
    let read = cache.read(key, |input| {
        Ok(Record { version: input.bytes()?, damaged: serde_json::from_slice(&input.bytes()?)? })
    });
    read.found()
}
