//! What an import does to the node's names, and which images nothing uses.

use std::collections::{BTreeMap, HashSet};

use imgverify_engine::{
    Digest,
    oci::name::Reference,
    report::{Change, UnusedImage},
    source::Incoming,
};

use super::Site;
use crate::inventory::{Image, ImageId};

/// containerd makes up the digests of a docker-save archive, so the id says what is the same.
pub(super) fn change(site: &Site, name: &str, id: Digest) -> Change {
    let has_name = |image: &&Image| image.records.iter().any(|record| record.name == name);
    let ids: Vec<_> = site.images().filter(has_name).map(|image| image.content.id).collect();
    if ids.is_empty() {
        Change::New
    } else if ids.contains(&id) {
        Change::Same
    } else {
        Change::Replaces
    }
}

/// By id, the node's images that no container uses, and that the archives do not have.
pub(super) fn idle(site: &Site, incoming: &Incoming) -> BTreeMap<Digest, Vec<ImageId>> {
    let mut idle = site.inventory.idle_images(&site.namespace);
    for own in &incoming.images {
        idle.remove(&own.image.id);
    }
    idle
}

/// The tags of idle images, if the archives have another tag of the same repository.
pub(super) fn unused(site: &Site, incoming: &Incoming) -> Vec<UnusedImage> {
    let repository = |name: &str| {
        Reference::parse(name).filter(|own| own.tag.is_some()).map(|own| own.repository)
    };
    let names: HashSet<_> = incoming.images.iter().flat_map(|own| &own.names).collect();
    let repositories: HashSet<_> = names.iter().filter_map(|name| repository(name)).collect();
    let mut unused = Vec::new();
    for (id, images) in idle(site, incoming) {
        for name in images.iter().flat_map(|own| site.inventory.images[*own].names()) {
            let is_superseded = repository(&name).is_some_and(|own| repositories.contains(&own));
            if is_superseded && !names.contains(&name) {
                unused.push(UnusedImage::new(name, id));
            }
        }
    }
    unused.sort_by(|one, other| one.name.cmp(&other.name));
    unused
}
