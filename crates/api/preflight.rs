//! Joins archives to a node. Neither knows of the other.

use std::sync::Arc;

use imgverify_engine::{run::parallel, source::Incoming};

use crate::{Archive, LayerSource, Node, Options, Report, Result};

/// Holds archives against the node that is to import them. It writes nothing but the
/// [cache](Options::cache).
///
/// ```no_run
/// use imgverify::{Archive, Node, Options, Preflight};
///
/// let preflight = Preflight::new(Archive::open("images.tar.zst")?, Node::discover()?);
/// let report = preflight.verify(&Options::default())?;
/// if let Some(import) = report.import() {
///     println!("{}: it needs {} bytes", report.verdict(), import.bytes_needed);
/// }
/// # Ok::<(), imgverify::Error>(())
/// ```
#[derive(Debug)]
pub struct Preflight {
    archive: Arc<Archive>,
    node: Node,
    discards_layers: bool,
}

impl Preflight {
    /// The images go to the node's [namespace](Node::namespace) and [snapshotter](Node::snapshotter),
    /// or else to those that its pods use.
    pub fn new(archive: Archive, node: Node) -> Self {
        Self { archive: Arc::new(archive), node, discards_layers: false }
    }

    /// Says that the import will be made with ctr's `--discard-unpacked-layers`. CRI's setting of
    /// that name acts only on pulls.
    #[must_use]
    pub fn discard_unpacked_layers(mut self, discards: bool) -> Self {
        self.discards_layers = discards;
        self
    }

    /// Verifies the archives for the node's platform, importer and ids. Then it works out the space
    /// that they need, and verifies the blobs and snapshots of the node that the import would reuse.
    /// [`Report::import`] has what would change.
    ///
    /// # Errors
    /// As for [`Archive::verify`] and [`Node::verify`].
    pub fn verify(&self, options: &Options) -> Result<Report> {
        let destination = imgverify_repair::destination(&self.node, options)?;
        let (report, incoming) =
            imgverify_airgap::verify_for(&self.archive, &destination, options)?;
        let incoming = Incoming { discards_layers: self.discards_layers, ..incoming };

        // A stream is spent by now.
        let paths = imgverify_airgap::paths(&self.archive);
        let source = paths.is_some().then(|| self.archive.clone() as Arc<dyn LayerSource>);
        let mut node = self.node.clone();
        for path in paths.unwrap_or_default() {
            node = node.repeat_in_fixes(["--against".into(), path]);
        }
        imgverify_repair::check_import(&node, source, &incoming, report, options)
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
