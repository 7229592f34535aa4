//! The archives that a node keeps its images in, as in the images folder of k3s.
//!
//! A full scan reads them whole. Any other run gets from the cache what that scan has found.

use imgverify_engine::{
    Digest, Result,
    cache::{Cache, Key},
    report::{Draft, Finding},
    source::LayerSource,
};

use crate::evidence::context::Context;

/// What the last reading of a source found.
struct Record {
    version: Vec<u8>,
    findings: Vec<Finding>,
}

pub(crate) fn check(context: &Context<'_>) -> Result<Vec<Draft>> {
    let scope = &context.inventory.scope;
    let mut findings = Vec::new();
    if !scope.some_images {
        for source in &context.settings.own_archives {
            findings.extend(damage(context, &**source)?);
        }
    }
    Ok(findings.into_iter().map(Draft).collect())
}

fn damage(context: &Context<'_>, source: &dyn LayerSource) -> Result<Vec<Finding>> {
    let (scope, cache) = (&context.inventory.scope, context.run.cache());
    let key = Key::Archives(Digest::of(source.describe().as_bytes()));
    let version = source.version().unwrap_or_default();
    let known = cache.and_then(|cache| load(cache, key)).filter(|known| !known.findings.is_empty());
    let was_damaged = known.is_some();
    if scope.quick || scope.only_new || context.settings.is_repair {
        match known {
            Some(known) if known.version == version => return Ok(known.findings),
            // Some have been replaced, which may have mended them.
            Some(_) if !scope.quick => {}
            _ => return Ok(Vec::new()),
        }
    }

    let findings: Vec<_> = source.damage(context.run)?.into_iter().map(|draft| draft.0).collect();
    if let Some(cache) = cache
        && (was_damaged || !findings.is_empty())
    {
        cache.write(key, |out| {
            out.bytes(&version)?;
            out.bytes(&serde_json::to_vec(&findings)?)
        });
        cache.sync();
    }
    Ok(findings)
}

fn load(cache: &Cache, key: Key) -> Option<Record> {
    let read = cache.read(key, |input| {
        Ok(Record { version: input.bytes()?, findings: serde_json::from_slice(&input.bytes()?)? })
    });
    read.found()
}
