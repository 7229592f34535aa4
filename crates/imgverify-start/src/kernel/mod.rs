//! What the kernel checks when it opens and executes a file.

pub(crate) mod access;
pub(crate) mod capabilities;
pub(crate) mod exec;
pub(crate) mod machine;
pub(crate) mod sizes;
