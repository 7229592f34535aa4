//! What runc does with mounts: it finds or creates each mount point, in order.

use imgverify_engine::{
    Code, Severity,
    fs::path,
    layer::meta::Kind,
    report::{Draft, End, Origin},
    rootfs::view::{self, Stop, View},
};

use crate::{
    container::{Container, Refusal},
    failure::{Halt, Reason},
    kernel::access::EXECUTE,
    workload::volume::{Mount, Purpose, Source},
};

/// Why a mount point cannot be used.
enum Obstacle<'a> {
    FolderOnFile,
    FileOnFolder,
    /// This file is on the way to it.
    BelowFile(Vec<u8>),
    /// It would have to be created in this mount.
    ReadOnly(&'a Mount),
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

impl<'a> Container<'a> {
    pub(crate) fn mount_all(&mut self) -> Result<(), Halt> {
        for mount in &self.workload.mounts {
            if self.budget.is_spent() {
                return Err(Halt::Undecided(End::Limit));
            }
            let wanted = path::rooted(mount.destination.as_bytes());
            let point = self.resolve_partly(path::absolute(&wanted)).unwrap_or(wanted);
            if let Some(obstacle) = self.obstacle(mount, &point)? {
                let draft = describe(mount, &obstacle).path(&point);
                if mount.purpose != Purpose::LikelyToken {
                    return Err(Halt::early(Reason::Mount.of(&point), draft));
                }
                self.warnings.push(draft.severity(Severity::Warning));
            }
            self.mounts.push((point, mount));
        }
        Ok(())
    }

    fn obstacle(&mut self, mount: &Mount, point: &[u8]) -> Result<Option<Obstacle<'a>>, Halt> {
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
            Err(Refusal::Unresolved(Stop::Absent(_))) => read_only.map(Obstacle::ReadOnly),
            // Whatever the keys of a ConfigMap or Secret are, none of them is a folder.
            Err(Refusal::Undecided(End::Volume)) if folder == Some(true) => match read_only {
                Some(outer @ Mount { source: Source::Known(volume), .. }) if !volume.shared => {
                    Some(Obstacle::ReadOnly(outer))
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
        let message = format!("the volume at {} may hide {}", mount.destination, path::show(&real));
        let draft = Draft::new(Code::EntrypointNotFound, message)
            .severity(Severity::Warning)
            .origin(Origin::Workload)
            .path(&real)
            .cause("the image has the command there, and what the volume holds is not known")
            .fix("if the volume does not supply the command, mount it elsewhere");
        if !self.warnings.contains(&draft) {
            self.warnings.push(draft);
        }
    }
}

fn describe(mount: &Mount, obstacle: &Obstacle<'_>) -> Draft {
    let at = &mount.destination;
    let is_token = matches!(mount.purpose, Purpose::Token | Purpose::LikelyToken);
    let (cause, errno, fix) = match obstacle {
        Obstacle::FolderOnFile => (
            "a folder is mounted on a file".to_owned(),
            "not a directory",
            "mount one key with subPath, and check that the key exists",
        ),
        Obstacle::FileOnFolder => (
            "a file is mounted on a folder".to_owned(),
            "not a directory",
            "end mountPath in the file's own name, outside any ConfigMap or Secret volume",
        ),
        Obstacle::BelowFile(file) => (
            format!("{} is not a directory", path::show(file)),
            "not a directory",
            "choose another mountPath",
        ),
        Obstacle::ReadOnly(outer) => (
            format!(
                "its mount point would have to be made in the read-only mount at {}",
                outer.destination
            ),
            "read-only file system",
            if is_token {
                "mount that volume on a folder of its own, or set automountServiceAccountToken: false"
            } else {
                "mount the outer volume on a folder of its own"
            },
        ),
    };
    let subject = match mount.purpose {
        Purpose::Volume => "a volume",
        Purpose::Runtime => "the runtime's own file",
        Purpose::Token | Purpose::LikelyToken => "the service account token",
    };
    Draft::new(Code::MountInvalid, format!("{subject} cannot be mounted at {at}"))
        .cause(cause)
        .symptom(format!("error mounting to rootfs at {at:?}: {errno}"))
        .fix(fix)
}
