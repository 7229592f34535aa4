//! `--allow` and `--deny`: the severities that the user asks for.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Digest, Run,
    oci::name,
    report::{Container, Finding, Image, Severity},
};

/// Makes an error of a finding that is denied.
pub fn deny(finding: &mut Finding, run: &Run) {
    let is_denied_warning = finding.severity == Severity::Warning && run.denies_warnings();
    if is_denied_warning || run.denied().contains(&finding.code) {
        finding.severity = Severity::Error;
    }
}

/// Makes a note of a finding that is allowed. If it is allowed for only some of its images, those
/// are taken from it, and come back in a note of their own.
pub fn allow(
    finding: &mut Finding,
    run: &Run,
    images: &BTreeMap<Digest, Image>,
) -> Option<Finding> {
    let mut typed_names = Vec::new();
    for (_, image) in run.allowed().iter().filter(|(code, _)| *code == finding.code) {
        let Some(image) = image else {
            finding.severity = Severity::Note;
            return None;
        };
        typed_names.push(image);
    }
    if typed_names.is_empty() {
        return None;
    }
    let allows = |name: &String| typed_names.iter().any(|typed| name::selects(typed, name));

    // An absent image has no id, only the name that was expected. A chart that could not be
    // looked into has only the name of its object.
    if finding.images.is_empty() {
        let is_named = |object: &Arc<Container>| {
            object.kind.is_some()
                && typed_names.iter().any(|name| object.pod.as_ref() == Some(name))
        };
        let objects_are_named =
            !finding.containers.is_empty() && finding.containers.iter().all(is_named);
        if finding.expected.as_ref().is_some_and(allows)
            || (finding.code.is_gap() && objects_are_named)
        {
            finding.severity = Severity::Note;
        }
        return None;
    }

    let (allowed, others): (Vec<_>, Vec<_>) = finding.images.iter().partition(|id| {
        let by_name = images.get(id).is_some_and(|image| image.names.iter().any(allows));
        by_name || allows(&id.to_string())
    });
    if allowed.is_empty() {
        return None;
    }
    if others.is_empty() {
        finding.severity = Severity::Note;
        return None;
    }
    finding.images = others;
    let mut note = finding.clone();
    note.severity = Severity::Note;
    note.images = allowed;
    note.containers.clear();
    Some(note)
}
