//! Image archives as a source for imgverify: their formats, the importers' rules, and the
//! Kubernetes manifests that they must serve. Depend on the `imgverify` crate instead.

mod archive;
mod catalog;
mod checksum;
mod contents;
mod envelope;
mod folder;
mod identify;
mod importer;
mod input;
mod inspect;
mod kubernetes;
mod outcome;
pub mod pasting;
mod platforms;
mod remedy;
mod source;
mod suffix;
pub mod verify;

pub use crate::{archive::Archive, importer::Importer, kubernetes::Manifests};
