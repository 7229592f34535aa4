//! The problem of a path that a process cannot open, and its likely cause.

use imgverify_engine::{
    fs::path,
    layer::meta::Kind,
    report::End,
    rootfs::view::{self, Stop},
};

use super::{Container, Refusal};
use crate::{
    Problem,
    failure::{Halt, Reason},
    problem::{Fault, Hint, Need, Unopened},
};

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
        let (reason, at, why, hint) = match refusal {
            Refusal::Undecided(end) => return Halt::Undecided(*end),
            Refusal::Unresolved(Stop::Unreadable(unreadable)) => return unreadable.clone().into(),
            Refusal::Unresolved(Stop::Unsearchable(directory, stat)) => {
                let hint = Some(Hint::Mode(stat.meta.clone()));
                (Reason::Unsearchable, directory.clone(), Unopened::Unsearchable, hint)
            }
            Refusal::Unresolved(stop) => {
                let Some(wanted) = self.rooted(path) else {
                    return Halt::Undecided(End::Undecided);
                };
                let hint = self.why_absent(&wanted, stop);
                (Reason::Absent, wanted, Unopened::Absent, hint)
            }
            Refusal::NotAFile(real, kind) => {
                (Reason::NotAFile, real.clone(), Unopened::NotAFile(*kind), None)
            }
            Refusal::NoExec(real) => (Reason::NoExec, real.clone(), Unopened::NoExec, None),
            Refusal::Forbidden(real, stat) => {
                let has_x_bit = stat.meta.mode & 0o111 != 0;
                let why =
                    Unopened::Forbidden { has_x_bit, in_volume: self.mount_at(real).is_some() };
                (Reason::Forbidden, real.clone(), why, Some(Hint::Mode(stat.meta.clone())))
            }
        };
        let uid = self.process.credentials.identity.uid;
        let problem = Fault::Unopened { subject: subject.into(), need, uid, why }.at(&at);
        self.fail(reason.of(at), Problem { hint, ..problem }.printing(symptom))
    }

    fn why_absent(&self, wanted: &[u8], stop: &Stop) -> Option<Hint> {
        match stop {
            Stop::NotADirectory(at) => Some(Hint::NotADirectory(at.clone())),
            Stop::Loop(at) => Some(Hint::Loop(at.clone())),
            Stop::Absent(at) => match self.mount_at(at) {
                Some((mount, _)) if self.exists(wanted) => {
                    Some(Hint::Hidden(mount.destination.clone()))
                }
                Some((mount, _)) => Some(Hint::NotInVolume(mount.destination.clone())),
                None => self.near_miss(wanted, at),
            },
            _ => None,
        }
    }

    /// The near miss that a file called `name` is somewhere else.
    pub(crate) fn elsewhere(&self, name: &[u8]) -> Option<Hint> {
        let found = self.find_anywhere(name)?;
        self.exists(&found).then_some(Hint::Elsewhere(found))
    }

    /// Why the walk to the rooted path `wanted` found nothing `at` some point, if that can be seen.
    pub(crate) fn near_miss(&self, wanted: &[u8], at: &[u8]) -> Option<Hint> {
        let (parent, name) = path::split(wanted);
        let parent = view::resolve(&mut { self.view }, b"", path::absolute(parent))
            .map_or(parent.to_vec(), |(real, _)| real);
        let own = path::join(&parent, name);
        match self.view.stat(&own) {
            Ok(Some(stat)) if stat.kind == Kind::Symlink => Some(Hint::DanglingLink {
                path: wanted.into(),
                target: stat.link,
                deleted_by: self.view.deleted_by(at),
            }),
            _ => self.view.deleted_by(&own).map(|by| Hint::Deleted { path: wanted.into(), by }),
        }
    }
}
