//! Registries and mirrors as a source for imgverify. Depend on the `imgverify` crate instead.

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
