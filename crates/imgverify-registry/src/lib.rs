//! Registries and mirrors as a source for imgverify. Depend on the `imgverify` crate instead.

mod credentials;
mod decode;
mod repository;
