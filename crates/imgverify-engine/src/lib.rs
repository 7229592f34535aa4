//! The engine of imgverify. Depend on the `imgverify` crate instead: only its API is stable.
//!
//! Data flows one way. A [`source`] supplies blobs; [`oci`] walks their documents; [`layer`] makes
//! one pass over each layer; [`rootfs`] merges the file lists; and [`report`] collects the findings.
//! The engine opens no socket, and knows no store's layout.

#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod cache;
#[allow(missing_docs, reason = "`imgverify` exports only three functions of it")]
pub mod fs;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod layer;
pub mod oci;
pub mod report;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod rootfs;
pub mod run;
pub mod source;

pub use crate::{
    oci::{digest::Digest, list::ImageList, platform::Platform},
    report::{Code, Report, Severity},
    run::{
        error::{Error, Result},
        limit::Limit,
        options::{Cancel, Options, Progress, Run},
    },
};
