//! Paths, id maps, and the reading of files that are not trusted.

pub mod disk;
pub mod files;
pub mod host;
pub mod idmap;
pub mod path;
pub mod reading;
