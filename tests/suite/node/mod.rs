//! Nodes: their stores, their hosts, and the cache.

mod cache;
mod damage;
pub mod faults;
mod healthy;
mod hosts;
pub mod remedies;
mod scan;
mod unusual;
