//! `ctr images import`. Release 2 uses the transfer service, unless it is given `--local`.
//!
//! What 1.6, 1.7 and 2 with `--local` all refuse is an error, although 2 alone takes it.

use imgverify_engine::{
    Platform, Result,
    layer::Compression,
    oci::image::{self, Descriptor, Store},
};

use super::Refusal;

pub fn refusal(compression: Compression) -> Option<Refusal> {
    (compression != Compression::None).then_some(Refusal::CtrCompression)
}

pub fn is_taken_by_2(compression: Compression) -> bool {
    matches!(compression, Compression::Gzip | Compression::Zstd)
}

/// ctr opens every entry that the machine accepts, not only the best, and needs them all.
pub fn sparse_index(
    store: &dyn Store,
    target: &Descriptor,
    wanted: &[Platform],
) -> Result<Option<Refusal>> {
    let Some(absent) = image::first_absent(store, target, wanted)? else { return Ok(None) };
    let enough = match (wanted, absent.platform()) {
        ([machine], Some(compatible)) if compatible != *machine => Some(machine.clone()),
        _ => None,
    };
    Ok(Some(Refusal::CtrSparseIndex { absent, enough }))
}
