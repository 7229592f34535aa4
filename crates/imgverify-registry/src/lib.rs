//! Registries and mirrors as a source for imgverify. Depend on the `imgverify` crate instead.

mod config;
mod credentials;
mod decode;
mod failure;
mod http;
mod repository;
