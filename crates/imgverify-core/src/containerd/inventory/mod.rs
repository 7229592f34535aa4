//! Makes the inventory of a node from its records.

mod images;
mod orphans;
mod sandbox;
mod select;
pub mod stored;

use std::collections::BTreeSet;

use imgverify_engine::{
    Platform, Result, Run,
    run::{error, memory},
};

use super::{Containerd, rebuild::Survey, tasks};
use crate::{
    inventory::{
        details::Details,
        link,
        model::{Container, Inventory, Runtime, Scope, SnapshotName},
        records::{CRI_NAMESPACE, ContainerRecord, Records},
    },
    invocation::Invocation,
    settings::Settings,
    snapshotter::{self, Snapshotter},
};

/// The inventory that the databases and the daemon give. If the databases are faulty, it is of
/// the records that a rebuild would write.
pub(crate) fn read(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    survey: Survey,
) -> Result<Inventory> {
    if !survey.is_sound() {
        let mut records = survey.inferred_records(containerd, settings, run)?;
        containerd.add_docker_containers(&mut records);
        let mut snapshotters: Vec<_> = survey.snapshotters().cloned().collect();
        if let Some(chosen) = &settings.snapshotter.name {
            snapshotters.retain(|snapshotter| snapshotter.name == *chosen);
        }
        drop(survey);
        memory::release_freed();
        return from_records(containerd, settings, run, records, snapshotters);
    }
    survey.back_up(run);
    let (bad_meta_pages, transactions) = (survey.bad_meta_pages(), survey.transactions());
    drop(survey);
    memory::release_freed();

    let mut records = Records { bad_meta_pages, transactions, ..containerd.records()? };
    let namespaces = namespaces(settings, &records)?;
    let snapshotters = snapshotter::find(containerd, &settings.snapshotter, &records, &namespaces)?;
    snapshotter::read_databases(&mut records, &snapshotters)?;
    from_records(containerd, settings, run, records, snapshotters)
}

/// The inventory that `records` give, wherever those came from. It reads the images' documents and
/// the containers' states, and no database.
pub(crate) fn from_records(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    records: Records,
    snapshotters: Vec<Snapshotter>,
) -> Result<Inventory> {
    let mut inventory = Inventory {
        scope: scope(settings, run, namespaces(settings, &records)?),
        runtime: runtime(containerd, settings, &records),
        read_at: jiff::Timestamp::now().as_nanosecond(),
        records,
        snapshotters: snapshotters.into_iter().collect(),
        ..Inventory::default()
    };
    let containers = containers(containerd, &inventory);
    select::check_pods_exist(&inventory, &containers)?;
    let found = images::read(containerd, settings, run, &inventory, &containers)?;
    inventory.runtime.platform = found.platform;
    inventory.fetched_documents = found.fetched_documents;
    link::add_images(&mut inventory, found.images);
    if !inventory.scope.some_images {
        orphans::add(&mut inventory, &settings.against, run)?;
    }
    link::add_containers(&mut inventory, containers, !settings.images.is_empty());
    Ok(inventory)
}

/// The records of containerd and of the snapshotters of `inventory`, as they are now.
pub(crate) fn fresh_records(containerd: &Containerd, inventory: &Inventory) -> Result<Records> {
    memory::release_freed();
    let mut records = containerd.records_after(&inventory.records)?;
    snapshotter::read_databases(&mut records, inventory.snapshotters.values())?;
    Ok(records)
}

/// The namespaces to check.
fn namespaces(settings: &Settings, records: &Records) -> Result<BTreeSet<String>> {
    let mut known: Vec<_> = records.namespaces.keys().cloned().collect();
    for name in &settings.namespaces {
        if !known.contains(name) && records.inferred.is_none() {
            return Err(error::unknown("namespace", name.clone(), known));
        }
    }
    if !settings.namespaces.is_empty() {
        known.retain(|name| settings.namespaces.contains(name));
    }
    Ok(known.into_iter().collect())
}

fn scope(settings: &Settings, run: &Run, namespaces: BTreeSet<String>) -> Scope {
    let mut platforms = run.platforms().to_vec();
    if platforms.is_empty() {
        platforms.push(Platform::kernel());
    }
    Scope {
        namespaces,
        some_namespaces: !settings.namespaces.is_empty(),
        some_images: !settings.images.is_empty() || !settings.pods.is_empty(),
        images: settings.images.clone(),
        pods: settings.pods.clone(),
        snapshotter: settings.snapshotter.name.clone(),
        quick: settings.quick,
        // A cache that cannot be written has not recorded the damage that earlier scans found.
        only_new: settings.only_new
            && !settings.quick
            && run.cache().is_some_and(|cache| cache.failure().is_none()),
        direct: settings.direct,
        expected: run.expected().to_vec(),
        platforms,
        sources: settings.against.iter().map(|source| source.describe()).collect(),
    }
}

fn runtime(containerd: &Containerd, settings: &Settings, records: &Records) -> Runtime {
    let runs_kubernetes = records.namespaces.contains_key(CRI_NAMESPACE)
        || containerd.layout.is_some_and(|layout| layout.kubernetes);
    Runtime {
        machine: containerd.host.machine(),
        own_root: containerd.own_root.clone(),
        root: containerd.root.clone(),
        socket: Some(containerd.socket()),
        client: containerd.client(),
        invocation: Invocation::of(settings),
        service: containerd.service(),
        platform: None,
        is_running: containerd.daemon.is_some(),
        is_rootless: containerd.idmap.is_some(),
        runs_kubernetes,
        has_cri_snapshotter: containerd.config.cri_snapshotter().is_some(),
        sandbox_image: sandbox::image_name(containerd, records, runs_kubernetes),
        ignored_sandbox_image: containerd.config.ignored_sandbox_image().map(String::from),
    }
}

/// Every container of the namespaces that are checked, not yet linked to anything.
fn containers(containerd: &Containerd, inventory: &Inventory) -> Vec<Container> {
    let mut containers = Vec::new();
    for name in &inventory.scope.namespaces {
        let namespace = inventory.namespace(name);
        if namespace.containers.is_empty() {
            continue;
        }
        let running = tasks::running_or_bundled(containerd, name, !inventory.is_inferred());
        for record in &namespace.containers {
            let details = Details::read(&containerd.root, record);
            let mut container = unlinked(inventory, name, record, details);
            container.is_running = running.contains(&record.id);
            containers.push(container);
        }
    }
    containers
}

pub(crate) fn unlinked(
    inventory: &Inventory,
    namespace: &str,
    record: &ContainerRecord,
    details: Details,
) -> Container {
    let snapshot = inventory.namespace(namespace).snapshot_of(record).map(|(snapshotter, key)| {
        SnapshotName { snapshotter: snapshotter.into(), key: key.into() }
    });
    Container {
        namespace: namespace.into(),
        id: record.id.clone(),
        recorded_at: record.created,
        image_name: record.image.clone(),
        snapshot,
        snapshotter: None,
        details,
        image: None,
        base: None,
        is_running: false,
        next_attempt: None,
    }
}
