//! The wording of what is wrong with the files that list an archive's images.

use imgverify_engine::{
    Code, Severity,
    report::{Draft, text},
};

use super::{Problem, docker::Obstacle, zarf::Difference};
use crate::{
    findings::not_found,
    input::Input,
    remedy::{self, Change},
};

const ZARF_FIX: &str = "copy the package again, or create it again with zarf package create";

impl Problem {
    pub fn word(&self, input: &Input) -> Draft {
        let name = input.name();
        let refused = |why: &str| Draft::new(Code::ArchiveImportRefused, format!("{name} {why}"));
        let resave = |why: String, symptom: String| {
            refused(&why)
                .symptom(symptom)
                .fix("save the images again, and do not repack the archive")
        };
        let repack = |why: &str, symptom: &str, change| {
            refused(why).symptom(symptom).fix(remedy::repack(input, change))
        };
        let of_zarf = |code, message: String| Draft::new(code, message).fix(ZARF_FIX);
        match self {
            Self::Invalid { member, why } => {
                Draft::new(Code::ManifestInvalid, format!("{member} in {name} is invalid"))
                    .cause(why)
                    .fix("save the images again")
            }
            Self::Repeated(index) => {
                refused(&format!("has more than one {index}, and importers use only the last"))
                    .severity(Severity::Warning)
                    .symptom("none: the images of the others are just not there")
                    .fix("if archives were joined with tar -A, keep them as separate files")
            }
            Self::RenamedConfig { named, found } => Draft::new(
                Code::Unverified,
                format!("the config {} no longer has the digest in its name", named.short()),
            )
            .cause(
                "it was edited or damaged after it was saved; containerd imports it under a new id",
            )
            .expected(named)
            .found(found)
            .fix("if nobody edited it, copy or save the archive again"),
            Self::NotFound { kind, path, obstacle } => {
                let why = match obstacle {
                    Obstacle::Spelling => "which the importer matches letter for letter",
                    Obstacle::LinkSpelling => "a link whose name is spelled another way in the tar",
                    Obstacle::HardLink => "a hard link, which the importer ignores",
                };
                resave(format!("names {path} in manifest.json, {why}"), not_found(*kind, path))
            }
            Self::InvalidTag(tag) => {
                resave(format!("has the invalid tag {tag:?}"), "invalid reference format".into())
            }
            Self::DanglingLink { link, target } => resave(
                format!("has a link, {link}, that does not point to a file"),
                format!("no target for symlink layer from {link:?} to {target:?}"),
            ),
            Self::NoLayout => repack(
                "has an index.json but no oci-layout",
                "unrecognized image format",
                Change::WriteLayout,
            ),
            Self::EmptyIndex => repack(
                "has an index.json with no images, which overrides its manifest.json",
                "no image is imported",
                Change::RemoveLayout,
            ),
            Self::NoIndex => repack(
                "has an oci-layout but no index.json",
                "missing index.json in OCI layout 1.0.0",
                Change::RemoveLayout,
            ),
            Self::LayoutVersion(version) => repack(
                &format!("is an OCI layout of version {version:?}"),
                &format!("unsupported OCI version {version}"),
                Change::WriteLayout,
            ),
            Self::ZarfDefinition => of_zarf(
                Code::ManifestInvalid,
                format!("zarf.yaml in {name} is not a package's definition"),
            ),
            Self::ZarfChecksums => of_zarf(
                Code::ChecksumMismatch,
                format!("checksums.txt in {name} does not match zarf.yaml"),
            ),
            Self::ZarfFiles(difference, files) => {
                let what = match difference {
                    Difference::Changed => "has files that do not match its checksums.txt",
                    Difference::Missing => "lacks files that its checksums.txt lists",
                    Difference::Unlisted => "has files that its checksums.txt does not list",
                };
                let message = format!("{name} {what}: {}", text::some_of(files, 10));
                of_zarf(Code::ChecksumMismatch, message)
                    .cause("Zarf refuses to deploy such a package")
            }
            Self::ZarfImage(image) => of_zarf(
                Code::ImageMissing,
                format!("{image} is named in zarf.yaml, and is not in the package"),
            )
            .expected(image),
        }
    }
}
