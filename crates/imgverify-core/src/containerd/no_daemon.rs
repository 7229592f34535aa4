//! Stands in for the daemon in a build without the `grpc` feature. It can never be connected.

use std::{collections::BTreeMap, io, ops::ControlFlow, path::Path, time::Duration};

use imgverify_engine::{Result, run::error};

use super::api::{Event, Introspection, Mount};
use crate::inventory::records::Namespace;

pub(crate) enum Daemon {}

type Answer = Result<Result<Vec<Mount>, String>>;

impl Daemon {
    pub(crate) fn connect(address: &Path) -> Result<Self> {
        Err(error::connecting(address, io::ErrorKind::Unsupported.into()))
    }

    pub(crate) fn introspect(&self) -> Result<Introspection> {
        match *self {}
    }

    pub(crate) fn subscribe(
        &self,
        _: &[String],
        _: Duration,
        _: impl FnMut(Option<Event>) -> ControlFlow<()>,
    ) -> Result<()> {
        match *self {}
    }

    pub(crate) fn namespaces(&self) -> Result<BTreeMap<String, Namespace>> {
        match *self {}
    }

    pub(crate) fn running(&self, _: &str) -> Result<Vec<String>> {
        match *self {}
    }

    pub(crate) fn lacks_snapshot(&self, _: &str, _: &str, _: &str) -> Result<bool> {
        match *self {}
    }

    pub(crate) fn remove_snapshot(&self, _: &str, _: &str, _: &str) -> Result<()> {
        match *self {}
    }

    pub(crate) fn mounts(&self, _: &str, _: &str, _: &str) -> Answer {
        match *self {}
    }

    pub(crate) fn create_lease(&self, _: &str, _: &str, _: jiff::Timestamp) -> Result<()> {
        match *self {}
    }

    pub(crate) fn delete_lease_and_collect(&self, _: &str, _: &str) -> Result<()> {
        match *self {}
    }

    pub(crate) fn begin_ingest(&self, _: &str, _: &str) -> Result<()> {
        match *self {}
    }

    pub(crate) fn abort_ingest(&self, _: &str, _: &str) -> Result<()> {
        match *self {}
    }

    pub(crate) fn view(&self, _: &str, _: &str, _: &str, _: &str, _: jiff::Timestamp) -> Answer {
        match *self {}
    }

    pub(crate) fn release(&self, _: &str, _: &str, _: &str) {
        match *self {}
    }
}
