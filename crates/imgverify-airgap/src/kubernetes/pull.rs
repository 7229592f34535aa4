//! When kubelet pulls an image although the node has it.

use imgverify_core::{Code, name::Reference, report::Draft};

use super::pod::PodContainer;

/// The warning, if kubelet would pull the image although it is present.
pub fn forced_pull(container: &PodContainer) -> Option<Draft> {
    let latest = Reference::parse(&container.image)
        .is_some_and(|name| name.tag.as_deref() == Some("latest"));
    let cause = match container.spec["imagePullPolicy"].as_str().unwrap_or_default() {
        "Always" => "imagePullPolicy is Always",
        "" if latest => "imagePullPolicy defaults to Always for the tag latest",
        _ => return None,
    };
    let draft = Draft::new(
        Code::PullForced,
        format!("kubelet will pull {} although it is present", container.image),
    );
    Some(
        draft
            .cause(cause)
            .symptom("ErrImagePull, on a node that reaches no registry")
            .fix("set imagePullPolicy: IfNotPresent"),
    )
}
