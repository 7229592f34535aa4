//! The findings for what in the manifests could not be looked into.

use imgverify_engine::{
    Code, Platform,
    report::{Container, Draft, Origin, text},
};

use super::repeats::Repeat;

const RENDER: &str = "render it first, as with helm template or kubectl kustomize";

fn gap(message: impl Into<String>) -> Draft {
    Draft::new(Code::Unverified, message).origin(Origin::Workload)
}

pub fn no_container(source: &str) -> Draft {
    gap(format!("{source} has no container, so no workload was checked"))
        .location(source)
        .fix("give rendered manifests, as helm template or kubectl kustomize writes them")
}

pub fn no_pod_for(platforms: &[Platform]) -> Draft {
    let platforms = text::some_of(platforms, 10);
    gap(format!("no pod can run on {platforms}, so no workload was checked"))
        .cause("each has an os, a node selector or a node affinity for another platform")
        .fix("give the platform of the site's nodes with --platform")
}

pub fn no_pod_template(object: Container) -> Draft {
    gap("a workload has no list of containers, so it was not checked")
        .containers([object])
        .fix("check its indentation and spelling; if it is a patch, give the result instead")
}

pub fn template(file: &str, line: u64) -> Draft {
    gap(format!("{file} is an unrendered template, so its images were not checked"))
        .location(file)
        .line(line)
        .fix(RENDER)
}

pub fn misleading_space(file: &str, line: u64, cause: &str) -> Draft {
    gap(format!("{file}:{line} does not mean what it shows, so the file was not wholly checked"))
        .cause(cause)
        .location(file)
        .line(line)
        .fix("type the indentation and the other spaces of that line again")
}

pub fn kustomization(file: &str, line: u64) -> Draft {
    gap(format!("{file} is a kustomization, and the images that it sets or adds were not checked"))
        .location(file)
        .line(line)
        .fix("give the output of kubectl kustomize instead")
}

pub fn placeholder(user: Container) -> Draft {
    gap("an image is named by a template's placeholder or a variable, so it was not checked")
        .containers([user])
        .fix(format!("{RENDER}; if the cluster fills it in, list the image with --expect"))
}

pub fn installer(object: Container) -> Draft {
    let kind = object.kind.as_deref().unwrap_or_default();
    let name = object.pod.as_deref().unwrap_or_default();
    gap(format!(
        "{kind} {name} installs objects that are not here, so their images were not checked"
    ))
    .fix("render what it installs, give that too, and add --allow unverified=NAME for it")
    .containers([object])
}

pub fn joined_objects(file: &str, repeat: &Repeat) -> Draft {
    let Repeat { key, first_line, line, .. } = repeat;
    gap(format!(
        "{file}:{line} repeats the key {key:?}, so kubectl drops the object at line {first_line}"
    ))
    .cause("two objects are joined without a separator; both were checked")
    .location(file)
    .line(*line)
    .fix("put a line with --- between them; in a list, start each with a dash")
}

pub fn dropped_image(file: &str, repeat: &Repeat) -> Draft {
    let Repeat { key, first_line, line, .. } = repeat;
    gap(format!(
        "{file}:{line} repeats the key {key:?}, so the value at line {first_line} was not checked"
    ))
    .cause("kubectl keeps only the last value, and the dropped one may name an image")
    .location(file)
    .line(*line)
    .fix("remove one of them; if they are two items of a list, start each with a dash")
}
