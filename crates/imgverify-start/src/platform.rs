//! Images whose config names the wrong architecture, as cross-builds often leave them.
//!
//! containerd does not check the platform of a single manifest, so only the program decides.

use imgverify_engine::{
    Code, Platform, Run,
    layer::Reread,
    oci::image::{BlobType, Image, PlatformProof, Problem},
    rootfs::{Tree, tree::TreeView},
};

use crate::{Budget, Machine, Outcome, Overrides, Workload};

/// Turns the `platform-missing` error of `image` into a warning, if its program is for the one
/// `wanted` platform. It then counts as an image for that platform.
pub fn correct(run: &Run, image: &mut Image, tree: &Tree, wanted: &[Platform]) {
    let budget = Budget::default();
    let check = |workload: &Workload, machine: &Machine| {
        let meter = budget.meter(());
        let view = TreeView { tree, reread: &Reread::default() };
        let outcome = crate::check_within(&view, workload, machine, &meter);
        crate::charge_run(run, &meter);
        outcome
    };
    if is_wrong(image, wanted, check) {
        image.correct_platform(wanted[0].clone(), PlatformProof::Program);
    }
}

/// The warning that takes the place of `platform-missing` for an image whose platform [`is_wrong`].
pub fn warning(image: &Image, machine: &Platform) -> Option<Problem> {
    image.wrong_platform(machine, PlatformProof::Program)
}

/// Whether `image` names another architecture than the one that is `wanted`, although
/// `check` finds its program to be for that one.
pub fn is_wrong(
    image: &Image,
    wanted: &[Platform],
    check: impl Fn(&Workload, &Machine) -> Outcome,
) -> bool {
    let ([machine], Some(config)) = (wanted, &image.config) else { return false };
    let is_single_manifest = image.documents.iter().all(|blob| blob.kind != BlobType::Index);
    if !image.foreign || !is_single_manifest || config.platform.os() != machine.os() {
        return false;
    }
    let workload = Workload::new(&config.process, &Overrides::default());
    let problem_on = |platform: &Platform| {
        let outcome = check(&workload, &Machine::new(platform.clone()));
        outcome.problem.map(|problem| problem.fault.code())
    };
    match problem_on(machine) {
        None => true,
        Some(Code::EntrypointFormat) => false,
        // It fails at a later step, which the start check will report.
        Some(_) => problem_on(&config.platform) == Some(Code::EntrypointFormat),
    }
}
