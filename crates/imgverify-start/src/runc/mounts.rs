//! What runc does with mounts: it finds or creates each mount point, in order.

use imgverify_engine::{
    Severity,
    fs::path,
    layer::meta::Kind,
    report::End,
    rootfs::view::{self, Stop, View},
};

use crate::{
    Problem,
    container::{Container, Refusal},
    failure::{Halt, Reason},
    kernel::access::EXECUTE,
    problem::Fault,
    workload::volume::{Mount, Purpose, Source},
};

/// Why a mount point cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    FolderOnFile,
    FileOnFolder,
    /// This file is on the way to it.
    BelowFile(Vec<u8>),
    /// It would have to be created in the mount at this destination.
    ReadOnly(String),
}

/// Whether a folder is mounted, if that is known.
fn is_folder(mount: &Mount, files: &dyn View) -> Option<bool> {
    match &mount.source {
        Source::Unknown => None,
        Source::File => Some(false),
        Source::Directory => Some(true),
        Source::Known(_) => Some(files.stat(b"").ok()??.kind == Kind::Directory),
    }
}

impl Container<'_> {
    pub(crate) fn mount_all(&mut self) -> Result<(), Halt> {
        for mount in &self.workload.mounts {
            if self.budget.is_spent() {
                return Err(Halt::Undecided(End::Limit));
            }
            let wanted = path::rooted(mount.destination.as_bytes());
            let point = self.resolve_partly(path::absolute(&wanted)).unwrap_or(wanted);
            if let Some(obstacle) = self.obstacle(mount, &point)? {
                let errno = match obstacle {
                    Obstacle::ReadOnly(_) => "read-only file system",
                    _ => "not a directory",
                };
                let destination = mount.destination.clone();
                let symptom = format!("error mounting to rootfs at {destination:?}: {errno}");
                let problem = Fault::Mount { destination, purpose: mount.purpose, obstacle }
                    .at(&point)
                    .printing(symptom);
                if mount.purpose != Purpose::LikelyToken {
                    return Err(Halt::early(Reason::Mount.of(&point), problem));
                }
                self.warnings.push(Problem { severity: Severity::Warning, ..problem });
            }
            self.mounts.push((point, mount));
        }
        Ok(())
    }

    fn obstacle(&mut self, mount: &Mount, point: &[u8]) -> Result<Option<Obstacle>, Halt> {
        let folder = is_folder(mount, &self.volumes[self.mounts.len()]);
        // Where an unknown mount is all that there is, the image's own start is being checked.
        if folder.is_none() && mount.purpose == Purpose::Runtime {
            return Ok(None);
        }
        let read_only = match self.mount_at(point) {
            Some((outer, _)) if outer.read_only => Some(outer),
            _ => None,
        };
        Ok(match self.resolve(path::absolute(point))? {
            Ok((_, stat)) => match (folder, stat.kind == Kind::Directory) {
                (Some(true), false) => Some(Obstacle::FolderOnFile),
                (Some(false), true) => Some(Obstacle::FileOnFolder),
                _ => None,
            },
            Err(Refusal::Unresolved(Stop::NotADirectory(file))) => Some(Obstacle::BelowFile(file)),
            Err(Refusal::Unresolved(Stop::Absent(_))) => {
                read_only.map(|outer| Obstacle::ReadOnly(outer.destination.clone()))
            }
            // Whatever the keys of a ConfigMap or Secret are, none of them is a folder.
            Err(Refusal::Undecided(End::Volume)) if folder == Some(true) => match read_only {
                Some(outer @ Mount { source: Source::Known(volume), .. }) if !volume.shared => {
                    Some(Obstacle::ReadOnly(outer.destination.clone()))
                }
                _ => None,
            },
            Err(_) => None,
        })
    }

    /// Warns if the image has the command at `path`, and a volume of unknown contents covers it.
    pub(crate) fn warn_if_hidden(&mut self, path: &[u8]) {
        let Some(wanted) = self.rooted(path) else { return };
        let Ok((real, stat)) = view::resolve(&mut { self.view }, b"", &wanted) else { return };
        if stat.kind != Kind::File || !self.process.credentials.may(EXECUTE, &stat) {
            return;
        }
        let Some((mount, inside)) = self.mount_at(&real) else { return };
        // A file that is mounted on the command is meant to replace it.
        if inside.is_empty() || mount.purpose != Purpose::Volume {
            return;
        }
        let problem = Fault::MayBeHidden(mount.destination.clone()).at(&real);
        if !self.warnings.contains(&problem) {
            self.warnings.push(problem);
        }
    }
}
