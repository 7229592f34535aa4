//! Paths, id maps, the reading of files that are not trusted, and the writing of outputs.

pub mod disk;
pub mod files;
pub mod host;
pub mod idmap;
pub mod output;
pub mod path;
pub mod reading;
