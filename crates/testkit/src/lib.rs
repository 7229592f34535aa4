//! Builds images and archives, and starts containerd, for the tests and benchmarks of imgverify.

pub mod archive;
mod cri;
pub mod docker;
pub mod image;
pub mod layer;
pub mod node;
pub mod programs;
pub mod registry;
pub mod run;

pub use crate::{
    archive::Archive,
    image::Image,
    layer::Layer,
    node::{Node, Setup},
    run::Ran,
};
