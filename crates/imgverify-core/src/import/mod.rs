//! Holds archives against the node that is to import them.
//!
//! | Question | File |
//! |---|---|
//! | Which names change, and which images are left unused? | `names.rs` |
//! | How much space does it take? | `estimate.rs`, with `filesystem.rs` |
//! | Does that fit, and does the kubelet then delete images? | `room.rs` |
//! | Is what it reuses intact, and can its users enter their containers? | `reuse.rs` |

mod estimate;
mod filesystem;
mod findings;
mod names;
mod reuse;
mod room;

use std::sync::LazyLock;

use imgverify_engine::{
    Digest, Report, Result, Run,
    report::{Import, ImportedImage, collector::Collector},
    run::error,
    source::{Destination, Incoming},
};

use self::{estimate::Estimate, findings::ImportProblem};
use crate::{
    checks::host,
    containerd::{Containerd, inventory, rebuild::Survey},
    inventory::{Image, Inventory, SnapshotterId, records::Namespace},
    scan::header,
    settings::Settings,
    snapshotter::Snapshotter,
};

/// The node as it is, and the place in it that the images go to.
struct Site {
    inventory: Inventory,
    namespace: String,
    snapshotter: SnapshotterId,
}

impl Site {
    fn read(containerd: &Containerd, settings: &Settings, run: &Run) -> Result<Self> {
        if let [_, second, ..] = &settings.namespaces[..] {
            return Err(error::input(second, "an import goes to one namespace; name only that"));
        }
        // The namespace need not exist yet, and all of them share the blobs.
        let mut whole = Settings::new(settings.location.clone());
        whole.snapshotter = settings.snapshotter.clone();
        whole.direct = settings.direct;
        let survey = Survey::take(containerd, &whole, run)?;
        let namespace = match settings.namespaces.first() {
            Some(name) => name.clone(),
            None => survey.import_namespace(containerd),
        };
        if whole.snapshotter.name.is_none() {
            whole.snapshotter.name = survey.import_snapshotter(containerd, &namespace);
        }
        let mut inventory = inventory::read(containerd, &whole, run, survey)?;
        // With faulty databases, the snapshotter may not have been found.
        if inventory.snapshotters.values().is_empty() {
            inventory.snapshotters.push(Snapshotter::named("overlayfs"));
        }
        let snapshotter = inventory.snapshotters.ids().next();
        let snapshotter = snapshotter.ok_or(error::input(&namespace, "it has no snapshotter"))?;
        Ok(Self { inventory, namespace, snapshotter })
    }

    fn snapshotter(&self) -> &Snapshotter {
        &self.inventory.snapshotters[self.snapshotter]
    }

    fn records(&self) -> &Namespace {
        static NONE: LazyLock<Namespace> = LazyLock::new(Namespace::default);
        self.inventory.records.namespaces.get(&self.namespace).unwrap_or(&NONE)
    }

    fn images(&self) -> impl Iterator<Item = &Image> {
        self.inventory.images.values().iter().filter(|image| image.namespace == self.namespace)
    }

    fn has_snapshot(&self, chain_id: Digest) -> bool {
        self.records().snapshot(&self.snapshotter().name, &chain_id.to_string()).is_some()
    }
}

/// What archives must suit to be imported here.
pub fn destination(containerd: &Containerd, settings: &Settings, run: &Run) -> Result<Destination> {
    let site = Site::read(containerd, settings, run)?;
    let runtime = &site.inventory.runtime;
    let is_this_machine = containerd.sees_host();
    Ok(Destination {
        platform: runtime.platform.clone().unwrap_or_else(imgverify_engine::Platform::kernel),
        tool: containerd.import_tool(&site.namespace),
        idmap: containerd.idmap.clone().filter(|idmap| idmap.complete),
        rules: site.snapshotter().format.rules(runtime.is_rootless),
        binfmt_entries: if is_this_machine {
            host::binfmt_entries(&containerd.host)
        } else {
            Vec::new()
        },
        is_this_machine,
    })
}

/// Adds to the `report` on some archives what importing them would do.
pub fn check(
    containerd: &Containerd,
    settings: &Settings,
    run: &Run,
    incoming: &Incoming,
    report: Report,
) -> Result<Report> {
    let mut collector = Collector::continuing(report);
    let site = Site::read(containerd, settings, run)?;
    collector.sources.extend(header::sources(containerd, &site.inventory));

    let estimate = Estimate::of(containerd, &site, incoming, run)?;
    let mut problems = room::check(containerd, settings, run, &site, incoming, &estimate)?;
    if containerd.idmap.as_ref().is_some_and(|idmap| !idmap.complete) {
        problems.push(ImportProblem::IdsUnknown);
    }
    for problem in problems {
        collector.add(problem.word(&site));
    }

    let mut import = Import::default();
    import.node = header::node_name(containerd, settings);
    import.namespace = site.namespace.clone();
    import.snapshotter = site.snapshotter().name.clone();
    import.filesystems = estimate.needs.iter().map(estimate::Need::report).collect();
    let tightest = estimate.tightest_of_store().report();
    (import.bytes_needed, import.bytes_free) = (tightest.bytes_needed, tightest.bytes_free);
    for (name, (id, bytes)) in &estimate.by_name {
        let change = names::change(&site, name, *id);
        import.images.push(ImportedImage::new(name.clone(), *id, change, *bytes));
    }
    import.unused = names::unused(&site, incoming);
    collector.import = Some(import);

    reuse::check(containerd, settings, run, site, incoming, &mut collector)?;
    Ok(collector.finish(run))
}
