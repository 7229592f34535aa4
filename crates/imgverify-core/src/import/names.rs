//! What an import does to the node's names, and which images nothing uses.

use std::collections::{BTreeMap, HashSet};

use imgverify_engine::{
    Digest,
    oci::name::Reference,
    report::{Change, UnusedImage},
    source::Incoming,
};

use super::Site;
use crate::inventory::Image;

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

/// The node's images that no container was made from, and that the archives do not have. Each id
/// comes with all its records.
pub(super) fn idle<'a>(site: &'a Site, incoming: &Incoming) -> BTreeMap<Digest, Vec<&'a Image>> {
    let inventory = &site.inventory;
    let mut wanted: HashSet<_> = incoming.images.iter().map(|own| own.image.id).collect();
    for container in inventory.containers.values() {
        if container.namespace == site.namespace {
            wanted.extend(container.image.map(|id| inventory.images[id].content.id));
        }
    }
    // The inventory lacks the containers of other snapshotters.
    let named: HashSet<_> = site.records().containers.iter().map(|own| &own.image).collect();
    for image in
        site.images().filter(|image| image.records.iter().any(|own| named.contains(&own.name)))
    {
        wanted.insert(image.content.id);
    }
    let mut idle: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for image in site.images().filter(|image| !wanted.contains(&image.content.id)) {
        idle.entry(image.content.id).or_default().push(image);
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
        for name in images.iter().flat_map(|image| image.names()) {
            let is_superseded = repository(&name).is_some_and(|own| repositories.contains(&own));
            if is_superseded && !names.contains(&name) {
                unused.push(UnusedImage::new(name, id));
            }
        }
    }
    unused.sort_by(|one, other| one.name.cmp(&other.name));
    unused
}
