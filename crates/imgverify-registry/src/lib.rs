//! Registries and mirrors as a source for imgverify. Depend on the `imgverify` crate instead.
//!
//! `config` says which hosts serve an image and `credentials` what to log in with. `client` makes
//! one request to one host over `http`, with `login`. `documents` and `download` turn answers into
//! bytes for two jobs: `verify` pulls as containerd does, from `resolve` on, and `source` takes good
//! bytes for a node's scan from any host.

mod auth;
mod client;
mod config;
mod content;
mod credentials;
mod decode;
mod documents;
mod download;
mod failure;
mod findings;
mod http;
mod login;
mod repository;
mod resolve;
mod search;
mod settings;
mod source;
mod verify;

pub use crate::{settings::RegistryConfig, source::fetch, verify::Registry};
