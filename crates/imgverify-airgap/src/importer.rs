//! What each importer does with an archive's name and compression.

use std::{path::Path, str::FromStr};

use imgverify_core::{Code, Error, Severity, error, layer::Compression, report::Draft, text};

use crate::{envelope::Envelope, input::Input, remedy, suffix};

/// The zstd window that k3s allows.
const K3S_WINDOW: u64 = 32 << 20;

/// Whose import rules apply to an archive. Its contents are verified under all of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Importer {
    /// The `agent/images` folder of k3s and rke2.
    #[default]
    K3s,
    /// `ctr images import`.
    Ctr,
    /// No importer's rules: only the contents count.
    Any,
}

impl FromStr for Importer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "k3s" | "rke2" => Ok(Self::K3s),
            "ctr" => Ok(Self::Ctr),
            "any" => Ok(Self::Any),
            _ => Err(error::input(text, "the importer is k3s, ctr or any")),
        }
    }
}

/// Why `importer` would reject or skip `input`, whatever is inside it.
pub fn refusal(importer: Importer, input: &Input, envelope: &Envelope) -> Option<Draft> {
    let (name, actual) = (input.name(), envelope.compression);
    let refused = |why: String| Draft::new(Code::ArchiveImportRefused, why);
    if let Input::Unpacked(folder) = input {
        // An OCI layout is a fine thing to verify, unless it stands where k3s looks for archives.
        let misplaced = importer == Importer::K3s
            && folder.canonicalize().is_ok_and(|path| {
                path.ancestors().any(|path| path.ends_with(Path::new("agent/images")))
            });
        return (misplaced || (importer != Importer::Any && !folder.join("oci-layout").exists()))
            .then(|| {
                refused(format!(
                    "{name} holds an unpacked archive, and an importer takes only packed ones"
                ))
                .fix(remedy::pack(folder))
            });
    }
    match importer {
        Importer::Any => None,
        Importer::Ctr => (actual != Compression::None).then(|| {
            let draft = match actual {
                Compression::Gzip | Compression::Zstd => refused(format!(
                    "{name} is {actual}, which only ctr 2 imports, and not with --local"
                ))
                .severity(Severity::Warning),
                _ => refused(format!("{name} is {actual}, which ctr does not decompress")),
            };
            draft
                .symptom("archive/tar: invalid tar header")
                .fix(remedy::import_decompressed(input, actual))
        }),
        Importer::K3s => {
            let recompress = || remedy::recompress(input, actual);
            let usual = suffix::usual(actual).zip(input.path());
            let rename =
                || usual.map_or_else(recompress, |(suffix, file)| remedy::rename(file, suffix));
            match suffix::compression(name.as_bytes()) {
                _ if envelope.largest_window > K3S_WINDOW => Some(
                    refused(format!(
                        "{name} has a zstd window of {}, and k3s allows 32 MiB",
                        text::size(envelope.largest_window)
                    ))
                    .symptom("window size exceeded")
                    .fix(recompress()),
                ),
                _ if input.is_stream() => None,
                None => Some(
                    refused(format!("k3s skips {name}, because of its suffix"))
                        .expected(text::some_of(suffix::K3S.map(|(suffix, _)| suffix), 8))
                        .symptom("none: the images are just not there")
                        .fix(rename()),
                ),
                Some(expected) => (expected != actual).then(|| {
                    let symptom = match expected {
                        Compression::None => "archive/tar: invalid tar header",
                        Compression::Gzip => "gzip: invalid header",
                        Compression::Zstd => "invalid input: magic number mismatch",
                        _ => "bad magic number",
                    };
                    refused(format!(
                        "{name} is {actual}, and k3s reads it as {expected} because of its suffix"
                    ))
                    .symptom(symptom)
                    .fix(rename())
                }),
            }
        }
    }
}
