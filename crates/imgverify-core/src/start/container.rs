//! The inside of a container that is about to start: its mounts, its credentials, and what a
//! process there gets when it opens a path.

use bstr::ByteSlice;

use super::{
    Halt, Machine, Workload,
    access::Credentials,
    failure::{Failed, Failure, Reason, Step},
};
use crate::{
    Code,
    layer::meta::{IMPLICIT_DIRECTORY, Kind},
    path,
    report::Draft,
    rootfs::view::{self, Stat, Stop, Unreadable, View, Walker},
};

pub(super) struct Container<'a> {
    pub(super) view: &'a dyn View,
    pub(super) workload: &'a Workload,
    pub(super) machine: &'a Machine,
    pub(super) credentials: Credentials,
    /// The resolved working directory.
    pub(super) cwd: Vec<u8>,
    /// The resolved mount points, and whether each is empty.
    mounts: Vec<(Vec<u8>, bool)>,
    /// Whether the last walk led into a volume.
    in_volume: bool,
    /// Every path that was looked at.
    pub(super) touched: Vec<Vec<u8>>,
    /// The way from the command to where the check is now.
    pub(super) way: Vec<Step>,
}

/// Why a process cannot open a path.
#[derive(Clone, Debug)]
pub(super) enum Refusal {
    Unresolved(Stop),
    NotAFile(Vec<u8>, Kind),
    Forbidden(Vec<u8>, Stat),
    /// The path is in a volume, which may hold anything.
    Volume,
}

impl Refusal {
    pub(super) fn is_absence(&self) -> bool {
        matches!(self, Self::Unresolved(Stop::Absent(_) | Stop::NotADirectory(_) | Stop::Loop(_)))
    }

    /// Go's text for the error number.
    pub(super) fn errno(&self) -> &'static str {
        match self {
            Self::Unresolved(Stop::NotADirectory(_)) => "not a directory",
            Self::Unresolved(Stop::Loop(_)) => "too many levels of symbolic links",
            Self::Unresolved(Stop::Absent(_)) => "no such file or directory",
            _ => "permission denied",
        }
    }
}

impl Walker for Container<'_> {
    fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        let directory =
            || Stat { kind: Kind::Directory, meta: IMPLICIT_DIRECTORY.clone(), link: Vec::new() };
        let mut mounts = self.mounts.iter().rev();
        if let Some((point, empty)) = mounts.find(|(point, _)| path::within(path, point)) {
            let deeper =
                self.mounts.iter().any(|(other, _)| other != point && path::within(other, path));
            self.in_volume |= !empty;
            return Ok((*empty && (path == point || deeper || path::within(&self.cwd, path)))
                .then(directory));
        }
        self.touched.push(path.to_vec());
        // runc creates the working directory and the mount points.
        let created = || {
            path::within(&self.cwd, path)
                || self.mounts.iter().any(|(point, _)| path::within(point, path))
        };
        Ok(self.view.stat(path)?.or_else(|| created().then(directory)))
    }

    fn may_search(&self, directory: &Stat) -> bool {
        self.credentials.may(super::access::EXECUTE, directory)
    }
}

impl<'a> Container<'a> {
    pub(super) fn new(
        mut view: &'a dyn View,
        workload: &'a Workload,
        machine: &'a Machine,
    ) -> Self {
        let mut mounts = Vec::new();
        for mount in &workload.mounts {
            // Links on the way to a mount point are followed as far as they exist.
            let wanted = path::rooted(mount.destination.as_bytes());
            let mut point = Vec::new();
            for name in path::names(&wanted) {
                point = match view::resolve(&mut view, &point, name) {
                    Ok((real, _)) | Err(Stop::Absent(real)) if real != point => real,
                    _ => path::join(&point, name),
                };
            }
            mounts.push((point, mount.empty));
        }
        let (credentials, cwd, touched, way) = Default::default();
        Self { view, workload, machine, credentials, cwd, mounts, in_volume: false, touched, way }
    }

    pub(super) fn resolve(
        &mut self,
        path: &[u8],
    ) -> Result<Result<(Vec<u8>, Stat), Refusal>, Halt> {
        self.in_volume = false;
        let cwd = self.cwd.clone();
        Ok(match view::resolve(self, &cwd, path) {
            Err(Stop::Unreadable(unreadable)) => return Err(unreadable.into()),
            _ if self.in_volume => Err(Refusal::Volume),
            resolved => resolved.map_err(Refusal::Unresolved),
        })
    }

    /// Opens a regular file for `access`, and gives its real path.
    pub(super) fn open(
        &mut self,
        path: &[u8],
        access: u32,
    ) -> Result<Result<(Vec<u8>, Stat), Refusal>, Halt> {
        Ok(self.resolve(path)?.and_then(|(real, stat)| match stat.kind {
            Kind::File if self.credentials.may(access, &stat) => Ok((real, stat)),
            Kind::File => Err(Refusal::Forbidden(real, stat)),
            kind => Err(Refusal::NotAFile(real, kind)),
        }))
    }

    /// Whether `path` leads to a regular file for someone who may go anywhere.
    pub(super) fn exists(&self, path: &[u8]) -> bool {
        view::resolve(&mut { self.view }, &self.cwd, path)
            .is_ok_and(|(_, stat)| stat.kind == Kind::File)
    }

    pub(super) fn step(&mut self, step: Step) {
        if self.way.last() != Some(&step) {
            self.way.push(step);
        }
    }

    /// Ends the check with `draft`, whose way ends in `end`.
    pub(super) fn fail(&self, failure: Failure, mut draft: Draft, end: &str) -> Halt {
        draft.0.way = self.way.iter().map(Step::to_string).collect();
        if !end.is_empty() {
            draft.0.way.push(end.into());
        }
        Halt::Fails(Box::new(Failed { failure, way: self.way.clone(), draft }))
    }

    /// Ends the check because `subject`, which is at `path`, cannot be opened for `verb`.
    /// `absent` is the code for its absence, and `forbidden` for a lack of rights.
    pub(super) fn refuse(
        &mut self,
        subject: &str,
        path: &[u8],
        refusal: &Refusal,
        verb: &str,
        [absent, forbidden]: [Code; 2],
        symptom: String,
    ) -> Halt {
        let uid = self.credentials.identity.uid;
        let owned = |real: &[u8], stat: &Stat| {
            let acl = if stat.meta.xattr(crate::layer::meta::ACCESS_ACL).is_some() {
                ", with an ACL"
            } else {
                ""
            };
            format!(
                "{} has mode {:04o} and owner {}:{}{acl}",
                path::show(real),
                stat.meta.mode,
                stat.meta.uid,
                stat.meta.gid
            )
        };
        let wanted =
            path::rooted(&path::join(if path.starts_with(b"/") { b"" } else { &self.cwd }, path));
        let (draft, end) = match refusal {
            Refusal::Volume => return Halt::Volume,
            Refusal::Unresolved(Stop::Unreadable(unreadable)) => return unreadable.clone().into(),
            Refusal::Unresolved(Stop::Absent(at) | Stop::NotADirectory(at) | Stop::Loop(at)) => {
                let cause = match refusal {
                    Refusal::Unresolved(Stop::NotADirectory(_)) => {
                        Some(format!("{} is not a directory", path::show(at)))
                    }
                    Refusal::Unresolved(Stop::Loop(_)) => {
                        Some(format!("the links at {} form a loop", path::show(at)))
                    }
                    _ => self.near_miss(&wanted, at),
                };
                let mut draft =
                    Draft::new(absent, format!("{subject} does not exist")).path(&wanted);
                draft.0.cause = cause;
                (draft.fix("add it to the image, or correct the path"), "absent".into())
            }
            Refusal::Unresolved(Stop::Unsearchable(directory, stat)) => (
                Draft::new(forbidden, format!("user {uid} cannot reach {subject}"))
                    .cause(owned(directory, stat))
                    .path(directory)
                    .fix(format!(
                        "let that user search {} (chmod a+x), or run as another user",
                        path::show(directory)
                    )),
                format!("no entry to {}", path::show(directory)),
            ),
            Refusal::NotAFile(real, kind) => (
                Draft::new(forbidden, format!("{subject} is a {kind}"))
                    .path(real)
                    .fix("name a program"),
                kind.to_string(),
            ),
            Refusal::Forbidden(real, stat) => {
                let nobody = verb == "execute" && stat.meta.mode & 0o111 == 0;
                let message = if nobody {
                    format!("{subject} lacks its x bit")
                } else {
                    format!("user {uid} may not {verb} {subject}")
                };
                let fix = format!("chmod a+rx {} in the image", path::show(real));
                (
                    Draft::new(forbidden, message).cause(owned(real, stat)).path(real).fix(fix),
                    "permission denied".into(),
                )
            }
        };
        let failure = match refusal {
            Refusal::Unresolved(Stop::Unsearchable(directory, _)) => {
                Reason::Unsearchable.of(directory)
            }
            Refusal::NotAFile(real, _) => Reason::NotAFile.of(real),
            Refusal::Forbidden(real, _) => Reason::Forbidden.of(real),
            _ => Reason::Absent.of(wanted),
        };
        self.fail(failure, draft.symptom(symptom), &end)
    }

    /// Why the walk to the rooted path `wanted` found nothing `at` some point, if that can be seen.
    pub(super) fn near_miss(&self, wanted: &[u8], at: &[u8]) -> Option<String> {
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
