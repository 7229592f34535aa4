//! What every run has: its options, threads, limits and errors.

pub mod error;
mod findings;
pub mod limit;
pub mod memory;
pub(crate) mod options;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod parallel;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod small_map;
#[allow(missing_docs, reason = "`imgverify` exports nothing of it")]
pub mod worklist;
