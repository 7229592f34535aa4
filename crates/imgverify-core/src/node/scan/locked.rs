//! `rootfs-locked`: a container's `/` takes its mode from a directory that the snapshotter makes,
//! and not from any layer. A strict umask thus locks users out of an image that is intact.

use std::sync::Arc;

use super::{Claim, Scan, Tenant, starts::open_root};
use crate::{
    Code, Severity,
    layer::{
        meta::{ACCESS_ACL, AclEntry, DEFAULT_ACL},
        program::Program,
    },
    node::{disk::Folder, snapshotter::ContainerRoot},
    report::Draft,
    rootfs::view::{Stat, Unreadable, View},
    start::{Identity, Outcome},
    text,
};

/// A root directory with nothing in it, which is all that a locked-out user finds.
pub(super) struct Shut(pub(super) Stat);

impl View for Shut {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        Ok(path.is_empty().then(|| self.0.clone()))
    }

    fn program(&self, _: &[u8]) -> Result<Arc<Program>, Unreadable> {
        Err(Unreadable::new("it is not unpacked"))
    }

    fn text(&self, _: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        Err(Unreadable::new("it is not unpacked"))
    }
}

fn locked(cause: String, fix: String) -> Draft {
    Draft::new(Code::RootfsLocked, "containers that do not run as root cannot enter their own /")
        .cause(cause)
        .fix(fix)
}

fn shuts_out_others(root: &Stat) -> bool {
    root.meta.mode & 1 == 0
}

impl Scan<'_> {
    /// The root that a new container of this snapshotter would get, and why, if that is not the usual one.
    fn next_root(&self, index: usize) -> Option<(Stat, Draft)> {
        let snapshotter = &self.snapshotters[index];
        if snapshotter.format.container_root != ContainerRoot::NewDirectory {
            return None;
        }
        let mut root = open_root();
        let folder = snapshotter.snapshots();
        let inherited = folder.as_ref().and_then(|folder| {
            self.reader(index).top(&Folder::Below(folder.clone(), Vec::new())).ok()
        });
        // Where there is a default ACL, the kernel ignores the umask.
        if let (Some(acl), Some(folder)) =
            (inherited.as_ref().and_then(|top| top.meta.xattr(DEFAULT_ACL)), folder)
        {
            let bits = |tag| {
                AclEntry::all(acl).find(|entry| entry.tag == tag).map(|entry| entry.permissions)
            };
            let group = bits(AclEntry::MASK).or(bits(AclEntry::OWNING_GROUP));
            root.meta.mode &= bits(AclEntry::OWNER)? << 6 | group? << 3 | bits(AclEntry::OTHER)?;
            root.meta.xattrs.push((ACCESS_ACL.into(), acl.into()));
            let cause = format!(
                "{} has a default ACL, so each container's root is made {:04o} and inherits it",
                folder.display(),
                root.meta.mode
            );
            let fix = format!(
                "setfacl -k {}, and remove the ACL that it came from; no re-import is needed",
                text::shell(folder.display())
            );
            return Some((root, locked(cause, fix)));
        }

        let unit = self.containerd.layout.map_or("containerd", |layout| layout.unit);
        let (maker, unit) = if snapshotter.proxy {
            (format!("the {} snapshotter", snapshotter.name), "snapshotter's")
        } else {
            ("containerd".into(), unit)
        };
        let fix =
            format!("set UMask=0022 in the {unit} unit and restart it; no re-import is needed");
        let cause = match snapshotter
            .process
            .as_ref()
            .and_then(|process| Some((process.pid, process.umask()?)))
        {
            Some((pid, umask)) => {
                root.meta.mode &= !umask;
                format!(
                    "{maker} (pid {pid}) has umask {umask:04o}, so each container's root is made {:04o}",
                    root.meta.mode
                )
            }
            // With no process to ask, the newest container shows what the next one would get.
            None => {
                let own = self.tenants.iter().filter(|tenant| {
                    self.snapshotter_of(tenant) == Some(index) && !tenant.details.remapped
                });
                root.meta.mode = self
                    .own_root(own.max_by_key(|tenant| tenant.details.created)?, index)?
                    .meta
                    .mode;
                format!(
                    "the newest container's root was made {:04o}, as happens when {maker} has umask {:04o}",
                    root.meta.mode,
                    !root.meta.mode & 0o777 | 0o022
                )
            }
        };
        (root.meta.mode != 0o755).then(|| (root, locked(cause, fix)))
    }

    fn own_root(&self, tenant: &Tenant, snapshotter: usize) -> Option<Stat> {
        self.reader(snapshotter).top(self.folders_of(tenant)?.first()?).ok()
    }

    /// The warnings that hold before any image or container is locked out.
    pub(super) fn standing_locks(&self) -> Vec<Claim> {
        let mut drafts = Vec::new();
        for (index, snapshotter) in self.snapshotters.iter().enumerate() {
            drafts.extend(
                self.next_root(index)
                    .filter(|(root, _)| shuts_out_others(root))
                    .map(|(_, draft)| draft.severity(Severity::Warning)),
            );
            if self.containerd.daemon.is_some()
                && snapshotter.format.is_layered()
                && snapshotter.process.as_ref().and_then(|maker| maker.umask()).is_none()
            {
                let draft = Draft::new(
                    Code::Unverified,
                    format!(
                        "the umask of the {} snapshotter was not checked: its process cannot be seen",
                        snapshotter.name
                    ),
                );
                drafts.push(draft.fix("run in the host's pid namespace, or give --host-root"));
            }
        }
        drafts.into_iter().map(|draft| Claim::new(draft, [])).collect()
    }

    /// The finding, if a new container of this image would be locked out. `start` checks it on a given root.
    pub(super) fn image_lock(
        &self,
        index: usize,
        top: Option<usize>,
        outcome: &Outcome,
        start: impl FnOnce(Stat) -> Outcome,
    ) -> Option<Draft> {
        let snapshotter = top.map_or(0, |top| self.snapshots[top].snapshotter);
        let files = top.and_then(|top| self.snapshots[top].files.as_ref());
        let (root, draft) = match self.snapshotters.get(snapshotter)?.format.container_root {
            // A copy starts with the root of the snapshot that it copies.
            ContainerRoot::Copied => {
                let (root, path) =
                    (self.reader(snapshotter).top(files?).ok()?, files?.locate(b"")?);
                let cause = format!(
                    "{path} has mode {:04o}, which each container's root copies",
                    root.meta.mode
                );
                (root, locked(cause, format!("chmod 755 {}", text::shell(path))))
            }
            _ => self.next_root(snapshotter)?,
        };
        let named = self.instances[index]
            .image
            .config
            .as_ref()
            .is_some_and(|config| config.process.user.split(':').next() != Some("root"));
        // A name that cannot be looked up yet is taken for an ordinary user's.
        let unknown = Identity { uid: 65534, gid: 65534, groups: Vec::new() };
        let user = outcome
            .identity
            .as_ref()
            .or((named && outcome.problem.is_none()).then_some(&unknown))?;
        (!user.may_enter(&root) && !self.is_sandbox_image(index))
            .then(|| with_symptom(draft, Some(start(root))))
    }

    /// The finding, if this container is locked out of the root that it has.
    pub(super) fn tenant_lock(
        &self,
        tenant: &Tenant,
        snapshotter: usize,
        outcome: &Outcome,
        start: impl FnOnce(Stat) -> Option<Outcome>,
    ) -> Option<Draft> {
        let root = self
            .own_root(tenant, snapshotter)
            .filter(|_| !tenant.details.remapped && !tenant.details.is_sandbox)?;
        if outcome.identity.as_ref()?.may_enter(&root) {
            return None;
        }
        let draft = self.next_root(snapshotter).map(|(_, draft)| draft).unwrap_or_else(|| {
            let cause = format!("the container's own root was made {:04o}, by a umask or a default ACL that no longer applies", root.meta.mode);
            locked(cause, "delete the pod or the container, so that it is created again; no re-import is needed".into())
        });
        Some(with_symptom(draft, start(root)))
    }
}

fn with_symptom(mut draft: Draft, outcome: Option<Outcome>) -> Draft {
    let problem = outcome.and_then(|outcome| outcome.problem).filter(|problem| {
        matches!(
            problem.0.code,
            Code::EntrypointNotFound | Code::EntrypointDenied | Code::LibraryMissing
        )
    });
    draft.0.symptom = problem.and_then(|problem| problem.0.symptom);
    draft
}
