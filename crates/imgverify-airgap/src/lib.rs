//! Image archives as a source for imgverify: their formats, and the importers' rules.
//! Depend on the `imgverify` crate instead.

mod archive;
mod catalog;
mod checksum;
mod contents;
mod envelope;
mod findings;
mod folder;
mod importer;
mod input;
mod inspect;
mod outcome;
mod platforms;
mod remedy;
mod source;
mod suffix;

pub use crate::{
    archive::{Archive, paths, verify_for},
    importer::Importer,
};
