//! What `--allow` accepts. Someone has made that change on purpose, so a repair leaves it alone.

use std::collections::{BTreeSet, HashMap, HashSet};

use imgverify_core::{
    checks::problem::Kind,
    diff::difference::{Difference, Exposed, Fault, Hidden, Remedy},
    inventory::{ImageId, SnapshotId},
    scan::Scan,
};
use imgverify_engine::{
    Code, Digest, Run,
    fs::path,
    oci::name,
    report::{repair::Advice, text},
};

pub(super) struct Accepted<'a> {
    scan: &'a Scan,
    run: &'a Run,
    /// The blobs that are accepted as they are.
    blobs: HashSet<Digest>,
    /// The snapshots that are accepted as lost or unreadable.
    snapshots: HashSet<SnapshotId>,
    /// The allowances, as `CODE=IMAGE`, that keep an error of another image from being mended.
    shared: BTreeSet<String>,
}

/// The accepted paths of one snapshot.
#[derive(Default)]
pub(super) struct AcceptedPaths<'a> {
    /// Each with whether that goes for all below it, as for a directory that has become a link.
    paths: HashMap<&'a [u8], bool>,
    /// The directories whose opaque mark, or lack of one, may be the cause of an accepted path.
    marks: HashSet<&'a [u8]>,
}

impl<'a> Accepted<'a> {
    pub(super) fn new(scan: &'a Scan, run: &'a Run) -> Self {
        let (blobs, snapshots) = (HashSet::new(), HashSet::new());
        let mut accepted = Self { scan, run, blobs, snapshots, shared: BTreeSet::new() };
        for problem in &scan.problems {
            let mut accepts = |code| accepted.accepts(code, &problem.images(&scan.inventory));
            match &problem.kind {
                Kind::Blob(own) if accepts(own.code()) => accepted.blobs.insert(own.blob.digest),
                Kind::Snapshot(id, own) if accepts(own.code()) => accepted.snapshots.insert(*id),
                _ => continue,
            };
        }
        accepted
    }

    pub(super) fn blob(&self, digest: Digest) -> bool {
        self.blobs.contains(&digest)
    }

    pub(super) fn snapshot(&self, id: SnapshotId) -> bool {
        self.snapshots.contains(&id)
    }

    /// The differences of a snapshot that can be mended without undoing an accepted one, and the
    /// paths that are accepted.
    pub(super) fn split(&mut self, id: SnapshotId) -> (Vec<&'a Difference>, AcceptedPaths<'a>) {
        let Scan { inventory, evidence, .. } = self.scan;
        let mut differences = Vec::from_iter(evidence.contents[id].differences());
        let mut accepted = AcceptedPaths::default();
        if self.run.allowed().is_empty() {
            return (differences, accepted);
        }
        let mut by_code = HashMap::new();
        for difference in differences.iter().filter(|own| own.is_damage()) {
            let Some(fault) = &difference.fault else { continue };
            let (code, images) = (fault.code(), &inventory.snapshots[id].images);
            if *by_code.entry(code).or_insert_with(|| self.accepts(code, images)) {
                accepted.add(difference);
            }
        }
        differences.retain(|difference| !accepted.is_undone_by(difference));
        (differences, accepted)
    }

    /// Whether `code` is accepted everywhere, or for each of `images`.
    pub(super) fn for_all(&self, code: Code, images: &[ImageId]) -> bool {
        if self.run.allowed().contains(&(code, None)) {
            return true;
        }
        let typed_names = self.typed_names(code);
        let is_named = |image: &ImageId| typed_names.iter().any(|own| self.selects(own, *image));
        !images.is_empty() && images.iter().all(is_named)
    }

    /// The images for which `code` is allowed, as the user typed them.
    fn typed_names(&self, code: Code) -> Vec<&'a str> {
        let allowed = self.run.allowed().iter().filter(|(allowed, _)| *allowed == code);
        allowed.filter_map(|(_, typed)| typed.as_deref()).collect()
    }

    /// Images share their snapshots and blobs, so it is enough that one of them accepts `code`.
    fn accepts(&mut self, code: Code, images: &[ImageId]) -> bool {
        if self.for_all(code, images) {
            return true;
        }
        let mut typed_names = self.typed_names(code);
        typed_names.retain(|typed| {
            images.iter().any(|image| self.selects(typed, *image)) || self.is_out_of_scope(typed)
        });
        self.shared.extend(typed_names.iter().map(|typed| format!("{code}={typed}")));
        !typed_names.is_empty()
    }

    fn selects(&self, typed: &str, image: ImageId) -> bool {
        let image = &self.scan.inventory.images[image];
        image.records.iter().any(|record| name::selects(typed, &record.name))
            || name::selects(typed, &image.content.id.to_string())
    }

    /// Whether `typed` names an image that was not looked at, and so may have any layer.
    fn is_out_of_scope(&self, typed: &str) -> bool {
        let inventory = &self.scan.inventory;
        if inventory.images.ids().any(|image| self.selects(typed, image)) {
            return false;
        }
        let mut names =
            inventory.scope.namespaces.iter().flat_map(|own| inventory.image_names(own));
        inventory.scope.some_images && names.any(|name| name::selects(typed, &name))
    }

    pub(super) fn advice(&self) -> Option<Advice> {
        if self.shared.is_empty() {
            return None;
        }
        let allowances = text::some_of(&self.shared, usize::MAX);
        let mut steps = vec![
            "allow it for all images that share the layer, or repair without that --allow".into(),
        ];
        if self.scan.inventory.scope.some_images {
            steps.insert(
                0,
                "to see which images share the layer, repair with no image or pod named".into(),
            );
        }
        let problem = format!(
            "some damage is left alone, because --allow {allowances} accepts it for an image that may share the layer"
        );
        Some(Advice::new(problem, steps))
    }
}

pub(super) fn would_be_undone(layer: Digest) -> Advice {
    Advice::new(
        format!(
            "the snapshot of layer {} is left alone: it must be made anew, and that would undo what --allow accepts",
            layer.short()
        ),
        vec!["save the accepted files, repair without --allow, and put them back".into()],
    )
}

impl<'a> AcceptedPaths<'a> {
    pub(super) fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// Whether a change at `path` would undo something that is accepted.
    pub(super) fn covers(&self, path: &[u8]) -> bool {
        self.paths.contains_key(path) || parents(path).any(|own| self.paths.get(own) == Some(&true))
    }

    fn add(&mut self, difference: &'a Difference) {
        let (path, fault) = (&difference.path[..], &difference.fault);
        self.paths.insert(path, !matches!(fault, Some(Fault::Metadata(_))));
        if matches!(
            fault,
            Some(
                Fault::Added(Some(Exposed::OpaqueMarkLost))
                    | Fault::Missing(Some(Hidden::OpaqueMark))
            )
        ) {
            self.marks.extend(parents(path));
        }
    }

    fn is_undone_by(&self, difference: &Difference) -> bool {
        let path = &difference.path[..];
        let changes_mark =
            matches!(difference.remedy, Some(Remedy::SetOpaque | Remedy::ClearOpaque));
        if !changes_mark {
            return self.covers(path);
        }
        // A directory's mark is no part of the metadata that may be accepted for it.
        let only_metadata = self.paths.get(path) == Some(&false);
        self.marks.contains(path) || (!only_metadata && self.covers(path))
    }
}

/// The directories above a rooted path.
fn parents(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let paths =
        std::iter::successors(Some(path), |own| (!own.is_empty()).then(|| path::split(own).0));
    paths.skip(1)
}
