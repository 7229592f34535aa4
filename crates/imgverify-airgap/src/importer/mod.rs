//! What each importer makes of an archive, beyond the rules that all of containerd's share.

pub(crate) mod ctr;
mod findings;
mod k0s;
pub(crate) mod k3s;
pub(crate) mod rke2;

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

use imgverify_engine::{
    Error, Platform,
    layer::Compression,
    oci::image::{Artifact, Descriptor},
    run::error,
    source::ImportTool,
};

use crate::{catalog::Format, envelope::Envelope, folder::Item, input::Input};

/// Whose import rules apply to an archive. Its contents are verified under all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Importer {
    /// The `agent/images` folder of k3s.
    #[default]
    K3s,
    /// `ctr images import`.
    Ctr,
    /// No importer's rules: only the contents count.
    Any,
    /// The `agent/images` folder of rke2, which imports it as k3s does.
    Rke2,
    /// The `images` folder of k0s.
    K0s,
}

impl FromStr for Importer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "k3s" => Ok(Self::K3s),
            "rke2" => Ok(Self::Rke2),
            "k0s" => Ok(Self::K0s),
            "ctr" => Ok(Self::Ctr),
            "any" => Ok(Self::Any),
            _ => Err(error::input(text, "the importer is k3s, rke2, k0s, ctr or any")),
        }
    }
}

impl Importer {
    pub(crate) fn of_tool(tool: ImportTool) -> Self {
        match tool {
            ImportTool::K3s => Self::K3s,
            ImportTool::Rke2 => Self::Rke2,
            ImportTool::K0s => Self::K0s,
            ImportTool::Ctr | ImportTool::Ctr2 => Self::Ctr,
            ImportTool::Docker => Self::Any,
        }
    }

    /// Whether it is k3s's importer, which rke2 has too.
    pub(crate) fn is_k3s(self) -> bool {
        matches!(self, Self::K3s | Self::Rke2)
    }

    /// Whether it drops the entries of other platforms. k3s takes them all.
    pub(crate) fn filters_platforms(self) -> bool {
        matches!(self, Self::Ctr | Self::K0s)
    }
}

/// The importer in whose images folder `path` lies.
pub fn of_folder(path: &Path) -> Option<Importer> {
    let is_below = |path: &Path| path.ancestors().any(|path| path.ends_with("agent/images"));
    if k0s::depth_in_images_folder(path).is_some() {
        Some(Importer::K0s)
    } else if is_below(path) || path.canonicalize().is_ok_and(|path| is_below(&path)) {
        Some(Importer::K3s)
    } else {
        None
    }
}

/// The importer that the place or the name of `path` shows it to be for.
pub fn of_path(path: &Path) -> Option<Importer> {
    of_folder(path).or(k0s::is_release_bundle(path).then_some(Importer::K0s))
}

/// Why an importer rejects or skips an archive, or a part of it.
pub enum Refusal {
    /// Its own tool pushes it to a registry.
    ForeignFormat(Format),
    Unpacked(PathBuf),
    K3sWindow,
    /// The suffix stands for this other compression, or for no archive.
    K3sSuffix(Option<Compression>),
    K0sSubfolder {
        file: PathBuf,
        top: PathBuf,
    },
    K0sCompression,
    CtrCompression,
    /// An index lists a manifest that is `absent`. Asking for the platform `enough` gets round it.
    CtrSparseIndex {
        absent: Descriptor,
        enough: Option<Platform>,
    },
    /// ctr stores everything, and then tries to unpack each name in turn.
    CtrArtifact {
        name: String,
        kind: Artifact,
    },
}

/// Why `importer` would reject or skip `item`, whatever images are in it.
pub fn refusal(
    importer: Importer,
    item: &Item,
    format: Format,
    envelope: &Envelope,
) -> Option<Refusal> {
    match (importer, &item.input) {
        (Importer::Any, _) => None,
        _ if format.goes_to_registry() => Some(Refusal::ForeignFormat(format)),
        (_, Input::Unpacked(folder)) => unpacked(importer, item, folder),
        (Importer::K3s | Importer::Rke2, input) => k3s::refusal(input, envelope),
        (Importer::Ctr, _) => ctr::refusal(envelope.compression),
        (Importer::K0s, _) => k0s::refusal(item, envelope.compression),
    }
}

/// An OCI layout is a fine thing to verify, unless it stands where an importer looks for archives.
fn unpacked(importer: Importer, item: &Item, folder: &Path) -> Option<Refusal> {
    let is_misplaced = match importer {
        Importer::K3s | Importer::Rke2 => of_folder(folder).is_some(),
        Importer::K0s => item.relative != Path::new("") || of_folder(folder).is_some(),
        Importer::Ctr | Importer::Any => false,
    };
    if !is_misplaced && folder.join("oci-layout").exists() {
        return None;
    }
    Some(Refusal::Unpacked(folder.into()))
}
