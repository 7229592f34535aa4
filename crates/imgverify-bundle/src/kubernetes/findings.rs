//! The wording of what is wrong with manifests and pods, and of what could not be looked into.

use imgverify_engine::{
    Code, Severity,
    report::{Draft, Origin, text},
};

use super::{ForcedPull, Gap, Unstarted, repeats::Repeat};

const RENDER: &str = "render it first, as with helm template or kubectl kustomize";

fn gap(message: impl Into<String>) -> Draft {
    Draft::new(Code::Unverified, message).origin(Origin::Workload)
}

impl Gap {
    pub fn word(&self) -> Draft {
        let at = |file: &str, line: &u64, message: String| gap(message).location(file).line(*line);
        match self {
            Self::NoContainer(source) => gap(format!(
                "{source} has no container, so no workload was checked"
            ))
            .location(source)
            .fix("give rendered manifests, as helm template or kubectl kustomize writes them"),
            Self::NoPodFor(platforms) => {
                let platforms = text::some_of(platforms, 10);
                gap(format!("no pod can run on {platforms}, so no workload was checked"))
                    .cause(
                        "each has an os, a node selector or a node affinity for another platform",
                    )
                    .fix("give the platform of the site's nodes with --platform")
            }
            Self::NoPodTemplate(object) => gap(
                "a workload has no list of containers, so it was not checked",
            )
            .containers([object.clone()])
            .fix("check its indentation and spelling; if it is a patch, give the result instead"),
            Self::Template(file, line) => {
                let message =
                    format!("{file} is an unrendered template, so its images were not checked");
                at(file, line, message).fix(RENDER)
            }
            Self::MisleadingSpace(file, line, cause) => {
                let message = format!(
                    "{file}:{line} does not mean what it shows, so the file was not wholly checked"
                );
                at(file, line, message)
                    .cause(cause)
                    .fix("type the indentation and the other spaces of that line again")
            }
            Self::Kustomization(file, line) => {
                let message = format!(
                    "{file} is a kustomization, and the images that it sets or adds were not checked"
                );
                at(file, line, message).fix("give the output of kubectl kustomize instead")
            }
            Self::Placeholder(user) => {
                let message = "an image is named by a template's placeholder or a variable, so it was not checked";
                gap(message).containers([user.clone()]).fix(format!(
                    "{RENDER}; if the cluster fills it in, list the image with --expect"
                ))
            }
            Self::Installer(object) => {
                let kind = object.kind.as_deref().unwrap_or_default();
                let name = object.pod.as_deref().unwrap_or_default();
                let message = format!(
                    "{kind} {name} installs objects that are not here, so their images were not checked"
                );
                gap(message).containers([object.clone()]).fix("render what it installs, give that too, and add --allow unverified=NAME for it")
            }
            Self::Channel(plan) => {
                gap("an upgrade Plan follows a channel, so any tag of its image was accepted")
                    .severity(Severity::Note)
                    .containers([plan.clone()])
                    .fix(
                        "set spec.version, which a site that cannot reach the channel needs anyway",
                    )
            }
            Self::JoinedObjects(file, Repeat { key, first_line, line, .. }) => {
                let message = format!(
                    "{file}:{line} repeats the key {key:?}, so kubectl drops the object at line {first_line}"
                );
                at(file, line, message)
                    .cause("two objects are joined without a separator; both were checked")
                    .fix("put a line with --- between them; in a list, start each with a dash")
            }
            Self::DroppedImage(file, Repeat { key, first_line, line, .. }) => {
                let message = format!(
                    "{file}:{line} repeats the key {key:?}, so the value at line {first_line} was not checked"
                );
                at(file, line, message)
                    .cause("kubectl keeps only the last value, and the dropped one may name an image")
                    .fix("remove one of them; if they are two items of a list, start each with a dash")
            }
        }
    }
}

impl Unstarted {
    pub fn word(&self) -> Draft {
        let unchecked = |why: &str| gap(format!("the start could not be checked: {why}"));
        let as_root = |why: &str, symptom: &str| {
            Draft::new(Code::RunAsRoot, format!("runAsNonRoot is set, and {why}"))
                .symptom(symptom)
                .fix("set runAsUser to a number other than 0")
        };
        match self {
            Self::Mistyped { field, kind } => unchecked(&format!("{field} is not {kind}"))
                .fix("correct it; Kubernetes refuses it too"),
            Self::OnlyInCluster(subject) => {
                unchecked(&format!("{subject} is only known in the cluster"))
            }
            Self::OutOfBudget => {
                imgverify_start::Problem::out_of_budget().word().origin(Origin::Workload)
            }
            Self::RootInPod => {
                as_root("runAsUser is 0", "container's runAsUser breaks non-root policy")
            }
            Self::RootInImage => as_root(
                "the image runs as root",
                "container has runAsNonRoot and image will run as root",
            ),
            Self::NamedUser(user) => as_root(
                &format!("the image's user {user:?} is not a number"),
                &format!(
                    "container has runAsNonRoot and image has non-numeric user ({user}), cannot verify user is non-root"
                ),
            ),
        }
    }
}

impl ForcedPull {
    pub fn word(self, image: &str) -> Draft {
        let field = self.field;
        let cause = if self.by_default {
            format!("{field} defaults to Always for the tag latest")
        } else {
            format!("{field} is Always")
        };
        Draft::new(Code::PullForced, format!("kubelet will pull {image} although it is present"))
            .cause(cause)
            .symptom("ErrImagePull, on a node that reaches no registry")
            .fix(format!("set {field}: IfNotPresent"))
    }
}
