//! The public face of an archive.

use std::{
    fs::File,
    io::Read,
    path::{self, Path, PathBuf},
};

use imgverify_bundle::Manifests;
use imgverify_engine::{
    Digest, Options, Report, Result, Run,
    oci::list::Checksums,
    run::{error, parallel},
    source::{Damage, Destination, Incoming, LayerSource, Request, run_of},
};

use crate::{
    Importer,
    folder::{self, Inputs, Item},
    input::Input,
    inspect::{self, Settings},
    source::{self, Indexes},
};

/// One or more image archives, to verify before an import or to mend a node from.
#[derive(Debug, Default)]
pub struct Archive {
    inputs: Inputs,
    settings: Settings,
    indexes: Indexes,
}

impl Archive {
    /// Opens a docker-save or OCI archive, an OCI layout folder, a Zarf package, a Hauler store or
    /// haul, a folder that skopeo wrote, or a folder of any of these.
    ///
    /// # Errors
    /// If the path cannot be read. What it holds is judged by [`verify`](Self::verify).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut archive) = (path.as_ref(), Self::default());
        let file = File::open(path).map_err(error::reading(path))?;
        let metadata = file.metadata().map_err(error::reading(path))?;
        if metadata.is_dir() {
            folder::collect(path, &mut archive.inputs)?;
        } else if metadata.is_file() && !path.starts_with("/dev") {
            archive.inputs.items.push(Item::named(Input::File(path.into())));
        } else {
            return Ok(Self::from_stream(path.display().to_string(), file));
        }
        archive.inputs.given.push(path.display().to_string());
        Ok(archive)
    }

    /// An archive that is read once, front to back, such as standard input.
    pub fn from_reader(reader: impl Read + Send + 'static) -> Self {
        Self::from_stream("the input".into(), reader)
    }

    fn from_stream(name: String, reader: impl Read + Send + 'static) -> Self {
        let mut archive = Self::default();
        archive.inputs.given.push(name.clone());
        archive.inputs.items.push(Item::named(Input::stream(name, reader)));
        archive
    }

    /// Adds the files of `other`, to be verified as one bundle under the settings of `self`.
    #[must_use]
    pub fn and(mut self, other: Archive) -> Self {
        self.inputs.given.extend(other.inputs.given);
        self.inputs.items.extend(other.inputs.items);
        self.inputs.pull_lists.extend(other.inputs.pull_lists);
        self
    }

    /// Chooses whose import rules apply. The default is [`Importer::K0s`] for k0s's folder and
    /// bundle, none for what Zarf, Hauler and skopeo push to a registry, and else [`Importer::K3s`].
    #[must_use]
    pub fn importer(mut self, importer: Importer) -> Self {
        self.settings.importer = Some(importer);
        self
    }

    /// Gives the `system-default-registry` of k3s or rke2, which store each image under that host too.
    #[must_use]
    pub fn default_registry(mut self, host: impl Into<String>) -> Self {
        self.settings.default_registry = Some(host.into());
        self
    }

    /// Compares each file with `checksums`, in the same pass.
    #[must_use]
    pub fn checksums(mut self, checksums: Checksums) -> Self {
        self.settings.checksums = Some(checksums);
        self
    }

    /// Adds workloads that must be able to start from these images.
    #[must_use]
    pub fn manifests(mut self, manifests: Manifests) -> Self {
        self.settings.manifests.push(manifests);
        self
    }

    /// Says that the target is rootless, with `count` subordinate ids.
    #[must_use]
    pub fn subids(mut self, count: u32) -> Self {
        self.settings.subids = Some(count);
        self
    }

    /// With `false`, trusts the page cache. By default files are read from the disk, and the pages
    /// that are cached must be right too.
    #[must_use]
    pub fn direct(mut self, direct: bool) -> Self {
        self.settings.trusts_page_cache = !direct;
        self
    }

    /// Reads every file once, and reports on every image.
    ///
    /// # Errors
    /// If a file cannot be read or is past a limit, or the run is cancelled. Damage is not an error.
    pub fn verify(&self, options: &Options) -> Result<Report> {
        Ok(self.inspect(None, options)?.0)
    }

    fn inspect(&self, node: Option<&Destination>, options: &Options) -> Result<(Report, Incoming)> {
        let run = Run::new(options).direct(!self.settings.trusts_page_cache);
        inspect::verify(&self.inputs, &self.settings, node, &run)
    }

    /// [`verify`](Self::verify) on a thread of its own, for any async runtime. Dropping the future
    /// stops the run.
    ///
    /// # Errors
    /// As for [`verify`](Self::verify).
    pub async fn verify_async(self, options: &Options) -> Result<Report> {
        parallel::unblock(options, move |options| self.verify(options)).await
    }
}

/// Verifies `archive` for one node, and says what it brings to that.
pub fn verify_for(
    archive: &Archive,
    node: &Destination,
    options: &Options,
) -> Result<(Report, Incoming)> {
    archive.inspect(Some(node), options)
}

/// The paths that `archive` was opened from, made absolute. Absent if one of them is a stream.
pub fn paths(archive: &Archive) -> Option<Vec<PathBuf>> {
    let Inputs { given, items, .. } = &archive.inputs;
    if items.iter().any(|item| item.input.is_stream()) {
        return None;
    }
    given.iter().map(|path| path::absolute(path).ok()).collect()
}

/// A stream is first copied to a temporary file, since a source can be asked several times.
/// In a folder, a file that cannot be read is passed over.
impl LayerSource for Archive {
    fn describe(&self) -> String {
        source::describe(&self.inputs)
    }

    fn fetch(&self, request: &Request<'_>) -> Result<()> {
        source::fetch(&self.inputs, &self.indexes, request)
    }

    fn diff_ids(&self, request: &Request<'_>) -> Result<Vec<Digest>> {
        source::diff_ids(&self.inputs, &self.indexes, run_of(request))
    }

    fn damage(&self, request: &Request<'_>) -> Result<Vec<Damage>> {
        source::damage(&self.inputs, run_of(request))
    }

    fn version(&self) -> Option<Vec<u8>> {
        let mut version = Vec::new();
        for item in &self.inputs.items {
            version.extend(item.input.stamp()?);
        }
        Some(version)
    }
}
