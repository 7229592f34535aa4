//! The wording of what is wrong with a set of images.

use std::collections::BTreeSet;

use imgverify_engine::{
    Code, Severity,
    fs::path,
    oci::name,
    report::{Draft, Origin, text},
};

use crate::{manifests::Absence, names::Conflict, workloads::Problem};

impl Conflict {
    pub fn word(&self, name: &str) -> Draft {
        let each = self.0.iter().map(|((archive, _), ids)| {
            format!("{} in {archive}", text::some_of(ids.iter().map(|id| id.short()), 2))
        });
        let message = format!("{name} names different images, and the last one imported wins");
        Draft::new(Code::ImageNameConflict, message)
            .images(self.0.values().flatten().copied())
            .found(text::some_of(each, 10))
            .fix("remove the older archive, or give the images different tags")
    }
}

impl Absence {
    /// The finding for `name`, which is not among those that are `present`.
    pub fn word(self, name: &str, present: &BTreeSet<String>) -> Draft {
        let referenced = |message: String| {
            Draft::new(Code::ImageReferenced, message)
                .expected(name)
                .with(name::near_miss(name, present.iter().map(String::as_str)), Draft::found)
                .symptom("ErrImagePull, once a controller starts a pod from it")
                .fix(
                    "add the image; if that part is never used, add --allow image-referenced=IMAGE",
                )
        };
        match self {
            Self::Unnamed => Draft::new(Code::ImageMissing, "a container names no image")
                .origin(Origin::Workload)
                .fix("set its image; if a template made it, a value is missing"),
            // This joins the finding of --expect.
            Self::Needed => name::image_missing(name, present),
            Self::Referenced => referenced(format!("{name} is not present")),
            Self::NoTag => referenced(format!("no tag of {name} is present")),
            Self::NotLookedUp => {
                Draft::new(Code::Unverified, format!("{name} has no tag, so it was not looked up"))
                    .severity(Severity::Note)
                    .origin(Origin::Workload)
                    .fix("list the tag that the operator uses with --expect")
            }
        }
    }
}

impl Problem {
    pub fn word(&self) -> Draft {
        match self {
            Self::Start(problem) => problem.word(),
            Self::Unstarted(why) => why.word(),
            Self::UnmappedUser(user) => user.word(),
            Self::UnmappedOwner { path, id, highest } => {
                let message = format!(
                    "{} has the owner {id}, and with hostUsers: false the ids end at {highest}",
                    path::show(path)
                );
                Draft::new(Code::IdmapTooSmall, message)
                    .severity(Severity::Warning)
                    .origin(Origin::Workload)
                    .path(path)
                    .cause("with id-mapped mounts the file belongs to nobody; without them the container cannot be created")
                    .symptom(format!("container ID {id} cannot be mapped to a host ID"))
                    .fix(format!("use ids up to {highest} in the image, or remove hostUsers: false"))
            }
        }
    }
}
