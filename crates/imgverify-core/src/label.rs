//! Images whose config names the wrong architecture, as cross-builds often leave them.
//!
//! containerd does not check the platform of a single manifest, so only the program decides.

use crate::{
    Code, Platform,
    image::Image,
    layer::Reread,
    rootfs::Tree,
    start::{self, Machine, Overrides, Workload},
};

/// Turns the `platform-missing` error of `image` into a warning, if its program is for the one
/// `wanted` platform. It then counts as an image for that platform.
pub fn correct(image: &mut Image, tree: &Tree, wanted: &[Platform]) {
    let ([machine], Some(config)) = (wanted, &image.config) else { return };
    let is_single_manifest = image.documents.iter().all(|blob| blob.noun != "index");
    if !image.foreign || !is_single_manifest || config.platform.os != machine.os {
        return;
    }
    let workload = Workload::new(&config.process, &Overrides::default());
    let problem_on = |platform: &Platform| {
        let outcome =
            start::check(tree, &Reread::default(), &workload, &Machine::new(platform.clone()));
        outcome.problem.map(|problem| problem.0.code)
    };
    let is_for_machine = match problem_on(machine) {
        None => true,
        Some(Code::EntrypointFormat) => false,
        // It fails at a later step, which the start check will report.
        Some(_) => problem_on(&config.platform) == Some(Code::EntrypointFormat),
    };
    if is_for_machine {
        let reason =
            "containerd does not check a single manifest's platform, and its program is for";
        image.correct_platform(machine.clone(), reason);
    }
}
