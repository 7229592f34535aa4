//! Asks the hosts that serve a repository, in their order.

use std::sync::Mutex;

use imgverify_engine::run::parallel::lock;

use crate::{
    client::{Client, Item, Remote},
    failure::{Failure, Failures, Reason},
    repository::Repository,
};

/// What to do after a host has served other bytes than were asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnDamage {
    /// As containerd does, whose pull then fails.
    Stop,
    NextHost,
}

pub struct HostSearch<'a> {
    pub client: &'a Client<'a>,
    on_damage: OnDamage,
    /// The failures of hosts that a later host made up for, other than not having the item.
    passed_over: Mutex<Failures>,
}

impl<'a> HostSearch<'a> {
    pub fn new(client: &'a Client<'a>, on_damage: OnDamage) -> Self {
        Self { client, on_damage, passed_over: Mutex::default() }
    }

    /// The first success of `ask` among the hosts that may be asked for `item`.
    pub fn first<T>(
        &self,
        repository: &Repository,
        item: Item<'_>,
        mut ask: impl FnMut(Remote<'_>) -> Result<T, Reason>,
    ) -> Result<T, Failures> {
        let route = self.client.route(&repository.registry);
        let endpoints: Vec<_> = match item {
            Item::Tag(_) => route.for_tags().collect(),
            Item::Manifest(_) | Item::Blob(_) => route.for_content().collect(),
        };
        let mut failures = Failures::default();
        for endpoint in endpoints {
            let remote = Remote { endpoint, repository };
            match ask(remote) {
                Ok(found) => {
                    failures.0.retain(|failure| failure.reason != Reason::NotFound);
                    lock(&self.passed_over).append(&failures);
                    return Ok(found);
                }
                Err(reason) => failures.push(remote.failure(reason)),
            }
            if self.on_damage == OnDamage::Stop && failures.damage().is_some() {
                return Err(failures);
            }
        }
        if failures.0.is_empty() || route.problem.is_some() {
            let problem =
                route.problem.as_deref().unwrap_or("none of its hosts has the capability");
            let reason = Reason::Config(problem.into());
            failures.push(Failure { host: repository.registry.clone(), reason });
        }
        Err(failures)
    }

    pub fn passed_over(&self) -> Failures {
        lock(&self.passed_over).clone()
    }
}
