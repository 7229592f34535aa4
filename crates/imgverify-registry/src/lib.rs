//! Registries and mirrors as a source for imgverify. Depend on the `imgverify` crate instead.
//!
//! `config` says which hosts serve an image and `credentials` what to log in with. `client` makes
//! one request to one host over `http`. `documents` and `download` turn answers into bytes, for a
//! node's scan in `source` and for the checks of `verify`.

mod auth;
mod client;
mod config;
mod credentials;
mod decode;
mod documents;
mod download;
mod failure;
mod findings;
mod http;
mod repository;
mod search;
mod settings;
mod source;
mod verify;

pub use crate::{settings::RegistryConfig, source::fetch, verify::Registry};
