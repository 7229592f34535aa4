//! The wording for a path that a process cannot open.

use bstr::ByteSlice;
use imgverify_engine::{
    Code,
    fs::path,
    layer::meta::{ACCESS_ACL, Kind},
    report::{Draft, End, Origin},
    rootfs::view::{self, Stat, Stop},
};

use super::{Container, Refusal};
use crate::failure::{Halt, Reason};

/// What a file is needed as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Command,
    /// A script's interpreter, or an ELF loader.
    Interpreter,
    /// What an interpreter reads.
    Script,
    Library,
}

impl Need {
    pub(crate) fn code_if_absent(self) -> Code {
        match self {
            Self::Command | Self::Script => Code::EntrypointNotFound,
            Self::Interpreter => Code::InterpreterMissing,
            Self::Library => Code::LibraryMissing,
        }
    }

    fn code_if_forbidden(self) -> Code {
        if self == Self::Library { Code::LibraryMissing } else { Code::EntrypointDenied }
    }

    fn is_executed(self) -> bool {
        matches!(self, Self::Command | Self::Interpreter)
    }
}

fn mode_and_owner(real: &[u8], stat: &Stat) -> String {
    let meta = &stat.meta;
    let acl = if meta.xattr(ACCESS_ACL).is_some() { ", with an ACL" } else { "" };
    format!(
        "{} has mode {:04o} and owner {}:{}{acl}",
        path::show(real),
        meta.mode,
        meta.uid,
        meta.gid
    )
}

impl Container<'_> {
    /// Ends the check because `subject`, which is at `path`, cannot be opened.
    pub(crate) fn refuse(
        &self,
        subject: &str,
        path: &[u8],
        refusal: &Refusal,
        need: Need,
        symptom: String,
    ) -> Halt {
        let uid = self.process.credentials.identity.uid;
        let forbidden = |message: String| Draft::new(need.code_if_forbidden(), message);
        let (failure, draft, end) = match refusal {
            Refusal::Undecided(end) => return Halt::Undecided(*end),
            Refusal::Unresolved(Stop::Unreadable(unreadable)) => return unreadable.clone().into(),
            Refusal::Unresolved(
                stop @ (Stop::Absent(_) | Stop::NotADirectory(_) | Stop::Loop(_)),
            ) => {
                let Some(wanted) = self.rooted(path) else {
                    return Halt::Undecided(End::Undecided);
                };
                let draft = self.absent(subject, &wanted, stop, need);
                (Reason::Absent.of(wanted), draft, "absent".into())
            }
            Refusal::Unresolved(Stop::Unsearchable(directory, stat)) => {
                let shown = path::show(directory);
                let draft = forbidden(format!("user {uid} cannot reach {subject}"))
                    .cause(mode_and_owner(directory, stat))
                    .path(directory)
                    .fix(format!(
                        "let that user search {shown} (chmod a+x), or run as another user"
                    ));
                (Reason::Unsearchable.of(directory), draft, format!("no entry to {shown}"))
            }
            Refusal::NotAFile(real, kind) => {
                let draft =
                    forbidden(format!("{subject} is a {kind}")).path(real).fix("name a program");
                (Reason::NotAFile.of(real), draft, kind.to_string())
            }
            Refusal::NoExec(real) => {
                let draft = forbidden(format!("{subject} is on a noexec mount"))
                    .path(real)
                    .origin(Origin::Workload)
                    .fix("keep the volume on a filesystem without noexec, or pass the script to its interpreter");
                (Reason::NoExec.of(real), draft, "noexec".into())
            }
            Refusal::Forbidden(real, stat) => {
                let message = if !need.is_executed() {
                    format!("user {uid} may not read {subject}")
                } else if stat.meta.mode & 0o111 == 0 {
                    format!("{subject} lacks its x bit")
                } else {
                    format!("user {uid} may not execute {subject}")
                };
                let fix = match self.mount_at(real) {
                    Some(_) => "give the file the mode 0555 in its volume; for a ConfigMap or Secret, set defaultMode".into(),
                    None => format!("chmod a+rx {} in the image", path::show(real)),
                };
                let draft =
                    forbidden(message).cause(mode_and_owner(real, stat)).path(real).fix(fix);
                (Reason::Forbidden.of(real), draft, "permission denied".into())
            }
        };
        self.fail(failure, draft.symptom(symptom), &end)
    }

    fn absent(&self, subject: &str, wanted: &[u8], stop: &Stop, need: Need) -> Draft {
        let mut draft = Draft::new(need.code_if_absent(), format!("{subject} does not exist"))
            .path(wanted)
            .fix("add it to the image, or correct the path");
        match stop {
            Stop::NotADirectory(at) => {
                draft.cause(format!("{} is not a directory", path::show(at)))
            }
            Stop::Loop(at) => draft.cause(format!("the links at {} form a loop", path::show(at))),
            Stop::Absent(at) => match self.mount_at(at) {
                Some((mount, _)) if self.exists(wanted) => draft
                    .cause(format!("the volume at {} hides the image's file", mount.destination))
                    .fix("mount the volume elsewhere, or mount single files with subPath"),
                Some((mount, _)) => draft
                    .cause(format!("the volume at {} has no such file", mount.destination))
                    .fix("add it to the volume, or correct the path"),
                None => {
                    draft.0.cause = self.near_miss(wanted, at);
                    draft
                }
            },
            _ => draft,
        }
    }

    /// The near miss that a file called `name` is somewhere else.
    pub(crate) fn elsewhere(&self, name: &[u8]) -> Option<String> {
        let found = self.find_anywhere(name)?;
        self.exists(&found).then(|| format!("the image has {} instead", found.as_bstr()))
    }

    /// Why the walk to the rooted path `wanted` found nothing `at` some point, if that can be seen.
    pub(crate) fn near_miss(&self, wanted: &[u8], at: &[u8]) -> Option<String> {
        let (parent, name) = path::split(wanted);
        let parent = view::resolve(&mut { self.view }, b"", path::absolute(parent))
            .map_or(parent.to_vec(), |(real, _)| real);
        let own = path::join(&parent, name);
        let link = self.view.stat(&own).ok().flatten().filter(|stat| stat.kind == Kind::Symlink);
        let deleted = self.view.deleted_by(if link.is_some() { at } else { &own });
        let deleted = deleted.map(|layer| format!("was deleted by layer {layer}"));
        match (link, deleted) {
            (Some(link), deleted) => Some(format!(
                "{} is a link to {}, which {}",
                path::show(wanted),
                link.link.as_bstr(),
                deleted.as_deref().unwrap_or("does not exist")
            )),
            (None, Some(deleted)) => Some(format!("{} {deleted}", path::show(wanted))),
            (None, None) => None,
        }
    }
}
