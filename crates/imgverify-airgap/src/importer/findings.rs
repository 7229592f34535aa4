//! The wording of an importer's refusals.

use std::path::Path;

use imgverify_engine::{
    Code, Severity,
    layer::Compression,
    oci::image::Artifact,
    report::{Draft, command::Command, text},
};

use super::{
    Refusal,
    k3s::ListProblem,
    rke2::{Obstacle, Unread},
};
use crate::{catalog::Format, envelope::Envelope, input::Input, remedy, suffix};

const INVALID_HEADER: &str = "archive/tar: invalid tar header";

fn refused(why: String) -> Draft {
    Draft::new(Code::ArchiveImportRefused, why)
}

impl Refusal {
    pub fn word(&self, input: &Input, envelope: &Envelope) -> Draft {
        let (name, actual) = (input.name(), envelope.compression);
        let rename = || match (input.path(), suffix::usual(actual)) {
            (Some(file), Some(suffix)) => remedy::rename(file, suffix),
            _ => remedy::recompress(input, actual),
        };
        match self {
            Self::ForeignFormat(format) => refused(format!(
                "{name} is a {format}, which no importer reads"
            ))
            .fix(match format {
                Format::Zarf => {
                    "deploy it with zarf package deploy, and verify it with no --importer"
                }
                _ => "skopeo copy dir:FOLDER docker-archive:images.tar:NAME:TAG",
            }),
            Self::Unpacked(folder) => refused(format!(
                "{name} holds an unpacked archive, and an importer takes only packed ones"
            ))
            .fix(remedy::pack(folder)),
            Self::K3sWindow => {
                let window = text::size(envelope.largest_window);
                refused(format!("{name} has a zstd window of {window}, and k3s allows 32 MiB"))
                    .symptom("window size exceeded")
                    .fix(remedy::recompress(input, actual))
            }
            Self::K3sSuffix(Some(expected)) => refused(format!(
                "{name} is {actual}, and k3s reads it as {expected} because of its suffix"
            ))
            .symptom(match expected {
                Compression::None => INVALID_HEADER,
                Compression::Gzip => "gzip: invalid header",
                Compression::Zstd => "invalid input: magic number mismatch",
                _ => "bad magic number",
            })
            .fix(rename()),
            Self::K3sSuffix(None) => refused(format!("k3s skips {name}, because of its suffix"))
                .expected(text::some_of(suffix::K3S.map(|(suffix, _)| suffix), 8))
                .symptom("none: the images are just not there")
                .fix(rename()),
            Self::K0sSubfolder { file, top } => {
                refused(format!("k0s skips {name}, because it is in a subfolder"))
                    .symptom("is a directory")
                    .fix(remedy::move_into(file, top))
            }
            Self::K0sCompression => {
                refused(format!("{name} is {actual}, and k0s imports only plain tar"))
                    .symptom(INVALID_HEADER)
                    .fix(remedy::decompress(input, actual))
            }
            Self::CtrCompression => {
                let why = match actual {
                    Compression::Gzip | Compression::Zstd => {
                        "only ctr 2 imports, and not with --local"
                    }
                    _ => "ctr does not decompress",
                };
                refused(format!("{name} is {actual}, which {why}"))
                    .symptom(INVALID_HEADER)
                    .fix(remedy::import_decompressed(input, actual))
            }
            Self::CtrSparseIndex { absent, enough } => {
                let entry = match absent.platform() {
                    Some(platform) => format!("{platform}, which this machine also accepts"),
                    None => "an entry with no platform".into(),
                };
                let draft =
                    refused(format!("{name} lacks a manifest that an index lists for {entry}"))
                        .symptom(format!("content digest {}: not found", absent.digest));
                let Some(platform) = enough else {
                    return draft.fix("pull the image with --all-platforms, and save it again");
                };
                let import = Command::new("ctr -n k8s.io images import --platform")
                    .arg(platform.to_string());
                let import = match input.path() {
                    Some(file) => import.path(file),
                    None => import.literal("-"),
                };
                draft
                    .cause("ctr 1.6, 1.7 and 2 --local fail on it; ctr 2 alone does not")
                    .fix(import)
            }
            Self::CtrArtifact { name: artifact, kind } => {
                let (versions, severity) = match kind {
                    Artifact::OwnTypes => ("ctr 1.6 fails", Severity::Warning),
                    Artifact::ImageTypes => ("ctr 1.6, 1.7 and 2 --local fail", Severity::Error),
                };
                refused(format!("{artifact} in {name} is an artifact, and {versions} to unpack it"))
                    .severity(severity)
                    .cause("the images are stored even so, but the command fails")
                    .symptom("mismatched image rootfs and manifest layers")
                    .fix("import it with --no-unpack, or leave the artifacts out")
            }
        }
    }
}

impl ListProblem {
    pub fn word(&self, list: &Path) -> Draft {
        let file = list.display();
        let draft = match self {
            Self::Absent(names) => {
                let names = text::some_of(names, 20);
                let message = format!("k3s will try to pull {names}, which {file} lists");
                Draft::new(Code::PullForced, message)
                    .fix("add those images, or move the list out of the folder")
            }
            Self::SkippedLines(numbers) => {
                let numbers = text::some_of(numbers, 10);
                refused(format!("k3s reads {file} as a list of images, and skips line {numbers}"))
                    .severity(Severity::Note)
            }
        };
        draft.location(file)
    }
}

impl Unread {
    pub fn word(&self) -> Draft {
        let Self { name, id, archive, obstacle } = self;
        let (cause, fix) = match obstacle {
            Obstacle::NotSaved => (
                "it reads only manifest.json, which does not list that image",
                "save it with docker save, ctr images export or skopeo copy to docker-archive:",
            ),
            Obstacle::DotFile => {
                ("it skips a file whose name starts with a dot", "rename the file")
            }
            Obstacle::BehindLink => {
                ("it follows no link to a folder", "move the file into agent/images")
            }
        };
        refused(format!("rke2 does not find its runtime image {name} in {archive}, and pulls it"))
            .cause(cause)
            .symptom("failed to get runtime image")
            .fix(fix)
            .images([*id])
            .location(archive)
    }
}
