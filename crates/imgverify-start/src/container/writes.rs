//! Writes that are certain to fail.

use imgverify_engine::{
    fs::{idmap::UNKNOWN_ID, path},
    layer::meta::Kind,
    rootfs::view::{Stat, Stop},
};

use super::{Container, Refusal, process::Ending};
use crate::{
    Problem,
    failure::Reason,
    kernel::{access::WRITE, capabilities::Capabilities},
    problem::{Fault, Hint, Unwritable},
    workload::{text::Text, volume::Source},
};

/// What a command does at a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Write {
    /// It opens the file for writing, or creates it.
    Open,
    /// It creates the file. One that is there may be left alone, or replaced.
    Create,
    /// The same, with the folders above it.
    CreateWithParents,
    Mode,
    /// It gives the file to this user, if that is known.
    Owner(Option<u32>),
}

impl Container<'_> {
    /// The ending of a command that does `write` at `file`, if it is certain to fail.
    pub(crate) fn failed_write(&mut self, file: &Text, write: Write) -> Option<Ending> {
        let file = file.known().filter(|file| !file.is_empty())?.as_bytes();
        let mark = self.touched.len();
        let (at, why) = self.obstacle_to(file, write)?;
        let is_unsettled = |real: &Vec<u8>| match self.mount_at(real) {
            Some((mount, _)) => {
                !mount.read_only
                    && !matches!(&mount.source, Source::Known(volume) if !volume.shared)
            }
            // A runtime may empty `/run`, which makes it no easier to write to.
            None if why != Unwritable::NoFolder
                && (path::within(real, b"/run") || path::within(real, b"/var/run")) =>
            {
                false
            }
            None => self.may_differ(real),
        };
        if self.touched[mark..].iter().chain(&self.rooted(file)).any(is_unsettled) {
            return None;
        }
        let (errno, hint) = match why {
            Unwritable::ReadOnly => ("Read-only file system", None),
            Unwritable::NoFolder => ("No such file or directory", None),
            Unwritable::Forbidden | Unwritable::NotOwner => {
                let errno = if why == Unwritable::Forbidden {
                    "Permission denied"
                } else {
                    "Operation not permitted"
                };
                (errno, Some(Hint::Mode(self.look(&at).ok()??.meta)))
            }
        };
        let uid = self.process.credentials.identity.uid;
        let problem = Fault::Unwritable { uid, why }.at(path::absolute(&at)).printing(errno);
        let halt = self.fail(Reason::Unwritable.of(&at), Problem { hint, ..problem });
        Some(self.halted(halt, mark)).filter(|ending| ending.fault.is_some())
    }

    /// The file or folder that stands in the way. It exists, and so its name is no secret.
    fn obstacle_to(&mut self, file: &[u8], write: Write) -> Option<(Vec<u8>, Unwritable)> {
        let creates = matches!(write, Write::Open | Write::Create | Write::CreateWithParents);
        let (real, stat, write) = match self.resolve(file).ok()? {
            Ok((real, stat)) if write == Write::Open && stat.kind == Kind::File => {
                (real, stat, write)
            }
            // A link may be changed in the place of what it leads to.
            Ok((real, stat)) if !creates && self.rooted(file)? == real => (real, stat, write),
            Err(Refusal::Unresolved(Stop::Absent(at))) if creates => {
                let folder = path::split(&at).0.to_vec();
                let wanted = self.resolve_partly(file)?;
                // `ln -f` and `mv` replace a link that leads nowhere.
                if write != Write::Open
                    && path::split(&wanted).1 != path::names(file).next_back()?
                {
                    return None;
                }
                if wanted != at && write != Write::CreateWithParents {
                    return Some((folder, Unwritable::NoFolder));
                }
                let stat = self.look(&folder).ok()??;
                (folder, stat, Write::Open)
            }
            Err(Refusal::Unresolved(Stop::Unsearchable(folder, _))) if write == Write::Open => {
                return Some((folder, Unwritable::Forbidden));
            }
            _ => return None,
        };
        let is_read_only = match self.mount_at(&real) {
            Some((mount, _)) => mount.read_only,
            None => self.workload.read_only_root,
        };
        let why = match write {
            _ if is_read_only => Unwritable::ReadOnly,
            _ if self.may_write(&stat, write) => return None,
            Write::Mode | Write::Owner(_) => Unwritable::NotOwner,
            _ => Unwritable::Forbidden,
        };
        Some((real, why))
    }

    fn may_write(&self, file: &Stat, write: Write) -> bool {
        let credentials = &self.process.credentials;
        let is_owner = file.meta.uid == credentials.identity.uid;
        match write {
            _ if !credentials.is_known() || file.meta.uid == UNKNOWN_ID => true,
            Write::Mode => is_owner || credentials.capabilities.has(Capabilities::FOWNER),
            Write::Owner(new) => {
                (is_owner && new.is_none_or(|new| new == file.meta.uid))
                    || credentials.capabilities.has(Capabilities::CHOWN)
            }
            _ => credentials.may(WRITE, file),
        }
    }
}
