//! Archives: their formats, their importers, and the manifests that they must serve.

pub mod archives;
mod bundles;
mod checksums;
mod distributions;
mod formats;
mod importer;
pub mod inputs;
mod limits;
mod manifests;
mod node;
mod remedies;
mod workloads;
