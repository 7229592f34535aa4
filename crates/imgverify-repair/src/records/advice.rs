//! What a rebuild leaves to a person.

use std::path::{Path, PathBuf};

use imgverify_core::{
    containerd::{Containerd, commands},
    inventory::{
        Inventory,
        inferred::{Inferred, Losses, Refusal},
    },
    invocation::Invocation,
};
use imgverify_engine::report::{repair::Advice, text};

use super::afresh;

/// How many images or containers a sentence names.
const NAMED: usize = 20;

/// For a store that has not been rebuilt.
pub(crate) fn of_plan(
    containerd: &Containerd,
    inventory: &Inventory,
    inferred: &Inferred,
) -> Vec<Advice> {
    let runtime = &inventory.runtime;
    let stopped = runtime.invocation.stopped(&runtime.root);
    let invocation = if inferred.is_in_use { &stopped } else { &runtime.invocation };
    let apply = invocation.apply();
    let mut advice = Vec::new();
    let mut steps = match &inferred.refusal {
        None if !inferred.is_in_use || !inferred.stale_layers.is_empty() => Vec::new(),
        None => vec![apply.to_string()],
        Some(Refusal::NoFileLists) => vec![invocation.with_source(Invocation::apply)],
        Some(Refusal::FolderNotFound(name)) => {
            let named = apply.clone().literal("--snapshotter").arg(name);
            vec![named.literal("--snapshotter-root FOLDER").to_string()]
        }
        Some(Refusal::Schema(_) | Refusal::Snapshotter(_)) => afresh::steps(containerd, inventory),
    };
    if !steps.is_empty() {
        if inferred.is_in_use {
            steps.insert(0, runtime.service.stop());
        }
        if !matches!(inferred.refusal, Some(Refusal::Schema(_) | Refusal::Snapshotter(_))) {
            steps.push(runtime.service.start());
        }
        advice.push(Advice::new(why_not(inferred.refusal.as_ref()), steps));
    }
    if inferred.refusal.is_none() && inferred.stale_layers.is_empty() {
        if !inferred.losses.unlisted_layers.is_empty() {
            let layers =
                text::some_of(inferred.losses.unlisted_layers.iter().map(|own| own.short()), 3);
            let problem = format!(
                "no file list tells which directory is the layer {layers}, so a rebuild would move it to the quarantine"
            );
            advice.push(Advice::new(problem, vec![invocation.with_source(Invocation::apply)]));
        }
        advice.extend(of_losses(containerd, &inferred.losses));
    }
    advice
}

fn why_not(refusal: Option<&Refusal>) -> String {
    let reason = match refusal {
        None => "a daemon is using them; pull, import and remove nothing until they are".into(),
        Some(Refusal::Schema(version)) => {
            format!("meta.db has version {version} of its schema, which this imgverify does not know; try a newer imgverify first")
        }
        Some(Refusal::Snapshotter(name)) => format!("the records of the {name} snapshotter are at stake, and it cannot write those"),
        Some(Refusal::FolderNotFound(name)) => format!("the folder of the {name} snapshotter was not found"),
        Some(Refusal::NoFileLists) => {
            "the layers are discarded, and nothing tells which directory is which layer; a proxy snapshotter also needs --snapshotter and --snapshotter-root".into()
        }
    };
    format!("imgverify does not rebuild the databases now: {reason}")
}

/// For what a rebuild cannot bring back.
pub(super) fn of_losses(containerd: &Containerd, losses: &Losses) -> Vec<Advice> {
    let mut advice = Vec::new();
    if !losses.named_by_id.is_empty() {
        let tag = |image| commands::tag_image(containerd, image).to_string();
        advice.push(Advice::new(format!(
                "no name is left for {}, so each is named by its id; a pod that asks for a tag cannot use it until it is tagged or imported again",
                text::count(losses.named_by_id.len(), "image")
            ), losses.named_by_id.iter().map(tag).collect()));
    }
    if !losses.names.is_empty() {
        let names = text::some_of(losses.names.iter().map(|image| &image.name), NAMED);
        advice.push(Advice::new(
            format!("it is not known which image had the name {names}"),
            vec!["find the image by its id or its other names, and tag it again".into()],
        ));
    }
    if !losses.containers.is_empty() {
        let ids = text::some_of(&losses.containers, NAMED);
        advice.push(Advice::new(format!("the container {ids} has no usable record or directory, and is dropped; what is left of its files is in the quarantine"), vec!["create it again; the kubelet does that by itself for a pod".into()]));
    }
    if !losses.running.is_empty() {
        let ids = text::some_of(&losses.running, NAMED);
        advice.push(Advice::new(
            format!("{ids} still runs, and containerd will not know it, so a pod would run twice"),
            vec!["reboot after the repair, in place of starting containerd".into()],
        ));
    }
    advice
}

pub(super) fn kept_elsewhere(folder: &Path, quarantine: &Path) -> Advice {
    Advice::new(
        format!(
            "what has no record in {} is on another filesystem than the quarantine",
            folder.display()
        ),
        vec![format!("find it in {}", quarantine.display())],
    )
}

pub(super) fn preserved(containerd: &Containerd, copies: &[PathBuf]) -> Advice {
    let folders = text::some_of(
        copies.iter().map(|copy| containerd.on_host(copy).display().to_string()),
        usize::MAX,
    );
    Advice::new(format!("containerd may delete what has no record, so the store is also kept, by hard links, in {folders}"), vec!["keep that folder until every image is back; it is a containerd root, which imgverify repair and export read with --root".into()])
}
