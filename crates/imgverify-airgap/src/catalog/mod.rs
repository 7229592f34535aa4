//! Which images an archive offers, and under which names. Each format has its file.

mod docker;
mod findings;
mod hauler;
mod oci;
mod skopeo;
pub(crate) mod zarf;

use std::{collections::HashMap, fmt};

use imgverify_engine::{
    Digest, Limit, Platform, Result,
    oci::image::{BlobType, Descriptor, json},
    run::{error, limit},
};

pub use self::docker::Saved;
use crate::{contents::Contents, folder::Item};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    DockerSave,
    Oci,
    Zarf,
    Hauler,
    /// What `skopeo copy` and `skopeo sync` write for `dir:`.
    SkopeoDir,
}

impl Format {
    /// Whether its own tool pushes it to a registry at the site, so that no importer reads it.
    pub fn goes_to_registry(self) -> bool {
        !matches!(self, Self::DockerSave | Self::Oci)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DockerSave => "docker-save",
            Self::Oci => "OCI",
            Self::Zarf => "Zarf package",
            Self::Hauler => "Hauler store",
            Self::SkopeoDir => "skopeo dir",
        })
    }
}

/// An index or a manifest, with the names that it would get.
pub struct Entry {
    pub target: Descriptor,
    pub names: Vec<String>,
}

/// What is wrong with the files that list the images.
#[derive(Clone)]
pub enum Problem {
    Invalid {
        member: String,
        why: String,
    },
    /// This index replaces an earlier one that differs.
    Repeated(&'static str),
    RenamedConfig {
        named: Digest,
        found: Digest,
    },
    /// `manifest.json` names a file that is there, and that the importer does not find.
    NotFound {
        kind: BlobType,
        path: String,
        obstacle: docker::Obstacle,
    },
    InvalidTag(String),
    DanglingLink {
        link: String,
        target: String,
    },
    NoLayout,
    EmptyIndex,
    NoIndex,
    LayoutVersion(String),
    ZarfDefinition,
    ZarfChecksums,
    ZarfFiles(zarf::Difference, Vec<String>),
    /// `zarf.yaml` names an image that is absent.
    ZarfImage(String),
}

#[derive(Default)]
pub struct Catalog {
    pub format: Format,
    pub entries: Vec<Entry>,
    /// The entries with no name that belong to another: its other platforms and attestations.
    pub parts: Vec<Descriptor>,
    /// The normalised tags in `manifest.json`, even where `index.json` displaces it.
    pub saved_tags: Vec<String>,
    /// Why containerd would refuse the archive, although its images can be read.
    pub refusals: Vec<Problem>,
    /// What is wrong with the files that list the images.
    pub problems: Vec<Problem>,
}

impl Catalog {
    /// Reads the index of the archive, and adds to `contents` the manifests that it implies.
    /// If it is `for_import`, a haul is read as containerd would read it, not as Hauler does.
    pub fn read(
        item: &Item,
        contents: &mut Contents,
        wanted: &[Platform],
        for_import: bool,
    ) -> Result<Self> {
        let name = item.input.name();
        if zarf::is_package(contents) {
            return zarf::read(&name, contents);
        }
        if skopeo::is_dir(contents) {
            return skopeo::read(item, contents);
        }
        if !for_import && let Some(catalog) = hauler::read(&name, contents)? {
            return Ok(catalog);
        }
        oci::read(&name, contents, wanted)
    }

    /// Decodes the file `member` of the archive `name`, if it is there and valid.
    fn parse<T>(
        &mut self,
        name: &str,
        contents: &Contents,
        member: &str,
        decode: fn(&[u8]) -> Result<T, String>,
    ) -> Result<Option<T>> {
        let Some(file) = contents.file(member) else { return Ok(None) };
        limit::check(Limit::DocumentSize, file.scan.size)
            .and(limit::check(Limit::DocumentsTotal, json::cost(file.json())))
            .map_err(|limit| error::past_limit(limit, format!("{member} in {name}")))?;
        match decode(file.json()) {
            Ok(value) => Ok(Some(value)),
            Err(why) => {
                self.problems.push(Problem::Invalid { member: member.into(), why });
                Ok(None)
            }
        }
    }

    /// Adds the entries of an `index.json`. Those with one digest become one.
    fn add_targets(&mut self, targets: impl IntoIterator<Item = (Descriptor, Option<String>)>) {
        let mut positions = HashMap::new();
        for (target, name) in targets {
            let position = *positions.entry(target.digest.clone()).or_insert(self.entries.len());
            if position == self.entries.len() {
                self.entries.push(Entry { target, names: Vec::new() });
            }
            self.entries[position].names.extend(name);
        }
    }
}

const IMAGE_NAME: &str = "io.containerd.image.name";
const REF_NAME: &str = "org.opencontainers.image.ref.name";

/// The first of the annotations `keys` that `target` has.
fn annotation<'a>(target: &'a Descriptor, keys: &[&str]) -> Option<&'a str> {
    let mut values = keys.iter().filter_map(|key| target.annotations.get(*key));
    values.find(|value| !value.is_empty()).map(String::as_str)
}
