//! Registries for the tests: Debian's real one, and one that misbehaves on request.
//!
//! All of them listen on the loopback interface of a [`Node`](crate::Node)'s private network.

mod certificates;
mod distribution;
mod network;
mod pull;
mod server;
mod storage;

pub use self::{
    certificates::Certificates,
    distribution::Distribution,
    server::{Ending, Request, Response, Server, Tls},
    storage::Storage,
};

/// The login that the tests' registries ask for.
pub const USER: &str = "reader";
pub const PASSWORD: &str = "s3cret pass&word";
/// `USER:PASSWORD` in base64.
pub const LOGIN: &str = "cmVhZGVyOnMzY3JldCBwYXNzJndvcmQ=";
