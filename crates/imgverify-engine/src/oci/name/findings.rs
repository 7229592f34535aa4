//! The wording for an image that a pod would not find by its name.

use std::collections::BTreeSet;

use super::{near_miss, normalise};
use crate::{Code, report::Draft};

const NO_PULL: &str = "ErrImagePull, on a node that reaches no registry";

/// The finding for an image that is wanted and is not among the names that are `present`.
pub fn image_missing(wanted: &str, present: &BTreeSet<String>) -> Draft {
    let missing = Draft::new(Code::ImageMissing, format!("{wanted} is not present"))
        .expected(wanted)
        .symptom(NO_PULL);
    match near_miss(wanted, present.iter().map(String::as_str)) {
        Some(near) if present.iter().any(|name| normalise(name) == wanted) => {
            missing.found(near).fix(format!("name the image {wanted}"))
        }
        Some(near) => missing.found(near).fix("add the image, or use the name that is present"),
        None => missing.fix("add the image"),
    }
}

/// The warning for an image that is stored under `names`, of which none is reachable.
pub fn unreachable(names: &[String]) -> Draft {
    let new = |message| Draft::new(Code::ImageNameUnreachable, message).symptom(NO_PULL);
    let Some(name) = names.first() else {
        return new("the image has no name, so containerd does not keep it".into())
            .fix("save the image by its name, not by its id");
    };
    // A bare word is most likely a tag, as skopeo and buildah write it.
    let full = Some(normalise(name)).filter(|full| full != name && name.contains(['/', ':']));
    let full = full.as_deref().unwrap_or("with registry, repository and tag");
    new(format!("CRI can never look up the name {name:?}"))
        .found(name)
        .fix(format!("give the image its full name, {full}"))
}
