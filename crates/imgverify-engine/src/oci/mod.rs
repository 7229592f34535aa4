//! The OCI image model: digests, names, platforms, documents, and lists of images.

pub mod digest;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod image;
pub mod list;
pub mod name;
pub(crate) mod platform;
