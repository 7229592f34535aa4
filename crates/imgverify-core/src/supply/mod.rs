//! What a store can supply: files and whole layers out of its snapshots, and its blobs.
//!
//! None of it reads a database. A file is told by its hash, and a layer by its diff ID, so the
//! store may be live, dead or damaged.

pub mod files;
pub mod layer;
pub mod neighbour;
