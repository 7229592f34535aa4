//! The engine of imgverify. Depend on the `imgverify` crate instead: only its API is stable.
//!
//! Data flows one way. A source (an archive, or a [`node`]) supplies blobs; [`image`] walks their
//! documents; [`layer`] makes one pass over each layer; [`rootfs`] merges the file lists; the
//! [`start`] check and the node's checks read those trees; and [`ledger`] collects the findings.
//! Only [`repair`] writes.

mod cache;
pub mod command;
pub mod digest;
pub mod error;
pub mod idmap;
pub mod image;
pub mod label;
pub mod layer;
pub mod ledger;
pub mod limit;
pub mod list;
pub mod name;
pub mod node;
mod options;
pub mod parallel;
pub mod path;
mod platform;
pub mod reading;
pub mod repair;
pub mod report;
pub mod rootfs;
pub mod source;
pub mod start;
pub mod text;

pub use crate::{
    digest::Digest,
    error::{Error, Result},
    limit::Limit,
    list::ImageList,
    node::containerd::pulls,
    options::{Cancel, Options, Progress, Run},
    platform::Platform,
    report::{Code, Report, Severity},
};
