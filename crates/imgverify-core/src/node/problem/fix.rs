//! The fixes that hold a command, or that several problems share.

use std::{collections::BTreeSet, fmt, path::Path};

use crate::{
    Digest,
    command::Command,
    node::containerd::ctr::{Ctr, docker},
};

pub(super) enum Fix<'a> {
    Repair,
    /// For a file in a snapshot.
    RepairFile {
        direct: bool,
        is_discarded: bool,
    },
    /// For a snapshot that was not compared. With the fix if it proves intact.
    RepairFromLayers {
        otherwise: Option<&'a str>,
    },
    /// For what only a new unpack mends.
    UnpackAgain,
    /// With no namespace, meta.db is damaged and no image was found that has the blob.
    ReplaceBlob {
        direct: bool,
        ctr: &'a Ctr,
        namespace: Option<&'a str>,
        digest: Digest,
    },
    RemoveBlob {
        ctr: &'a Ctr,
        namespace: &'a str,
        digest: Digest,
    },
    RemoveSnapshot {
        ctr: &'a Ctr,
        namespace: &'a str,
        snapshotter: &'a str,
        key: &'a str,
    },
    /// Moves the directories with these ids out of a `snapshots` folder.
    MoveAside {
        folder: &'a Path,
        ids: &'a BTreeSet<u64>,
    },
    RemoveDefaultAcl {
        folder: &'a Path,
    },
    OpenDirectory {
        location: &'a str,
    },
    /// With the systemd unit.
    SetUmask {
        unit: &'a str,
    },
}

impl fmt::Display for Fix<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Repair => f.write_str("imgverify repair"),
            Self::RepairFile { direct, is_discarded } => {
                f.write_str(repair(direct))?;
                if is_discarded {
                    f.write_str(" --against ARCHIVE or --fetch")?;
                }
                f.write_str(
                    "; this node's copy is at fault, and a new pull or import would keep it",
                )
            }
            Self::RepairFromLayers { otherwise } => {
                f.write_str(
                    "imgverify repair --against ARCHIVE, with the archive that the image came from, or with --fetch",
                )?;
                match otherwise {
                    Some(fix) => write!(f, "; if nothing differs, {fix}"),
                    None => Ok(()),
                }
            }
            Self::UnpackAgain => f.write_str(
                "imgverify repair lists what to remove before the images are imported again",
            ),
            Self::ReplaceBlob { direct, ctr, namespace, digest } => {
                let remove = remove_blob(ctr, namespace.unwrap_or("NAMESPACE"), digest);
                write!(
                    f,
                    "{} --against ARCHIVE or --fetch; or {remove} and import again; an import alone keeps it",
                    repair(direct)
                )
            }
            Self::RemoveBlob { ctr, namespace, digest } => {
                remove_blob(ctr, namespace, digest).fmt(f)
            }
            Self::RemoveSnapshot { ctr, namespace, snapshotter, key } => {
                if namespace == docker::NAMESPACE
                    && let Some(container) = docker::container_of(key)
                {
                    return f.write_str(&docker::removal([container]));
                }
                // Any other key than a chain ID is a container's or a build's own.
                if key.parse::<Digest>().is_err() {
                    f.write_str("this gives up the files that were written in it: ")?;
                }
                let snapshots = ctr.namespace(namespace).literal("snapshots --snapshotter");
                snapshots.arg(snapshotter).literal("rm").arg(key).fmt(f)
            }
            Self::MoveAside { folder, ids } => {
                let moving = Command::new("mv")
                    .args(ids.iter().map(u64::to_string))
                    .literal(r#""$(mktemp -d ../unrecorded.XXXXXX)""#);
                Command::new("(cd").path(folder).and(moving).suffix(")").fmt(f)
            }
            Self::RemoveDefaultAcl { folder } => {
                let remove = Command::new("setfacl -k").path(folder);
                write!(f, "{remove}, and remove the ACL that it came from; no re-import is needed")
            }
            Self::OpenDirectory { location } => Command::new("chmod 755").path(location).fmt(f),
            Self::SetUmask { unit } => {
                write!(
                    f,
                    "set UMask=0022 in the {unit} unit and restart it; no re-import is needed"
                )
            }
        }
    }
}

/// The page cache can hide from a repair what a direct scan has found.
fn repair(direct: bool) -> &'static str {
    if direct { "imgverify repair --direct" } else { "imgverify repair" }
}

fn remove_blob(ctr: &Ctr, namespace: &str, digest: Digest) -> Command {
    ctr.namespace(namespace).literal("content rm").arg(digest.to_string())
}
