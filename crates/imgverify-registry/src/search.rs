//! Asks the hosts that serve a repository, in their order.

use std::sync::Mutex;

use imgverify_engine::run::parallel::lock;

use crate::{
    client::{Client, Item, Job, Remote},
    config::endpoint::Endpoint,
    failure::{Failure, Failures, Reason},
    repository::Repository,
};

pub struct HostSearch<'a> {
    pub client: &'a Client<'a>,
    /// The failures of hosts that a later host made up for, other than not having the item.
    passed_over: Mutex<Failures>,
}

impl<'a> HostSearch<'a> {
    pub fn new(client: &'a Client<'a>) -> Self {
        Self { client, passed_over: Mutex::default() }
    }

    /// The first success of `ask` among the hosts that are asked for content by its digest.
    pub fn first<T>(
        &self,
        repository: &Repository,
        ask: impl FnMut(Remote<'_>) -> Result<T, Reason>,
    ) -> Result<T, Failures> {
        let route = self.client.route(&repository.registry);
        self.first_of(route.for_content(), repository, ask)
    }

    /// The first success of `ask` among the hosts that may say what the name `item` stands for.
    pub fn resolving<T>(
        &self,
        repository: &Repository,
        item: Item<'_>,
        ask: impl FnMut(Remote<'_>) -> Result<T, Reason>,
    ) -> Result<T, Failures> {
        let route = self.client.route(&repository.registry);
        self.first_of(route.for_names(item), repository, ask)
    }

    fn first_of<T>(
        &self,
        endpoints: Vec<&Endpoint>,
        repository: &Repository,
        mut ask: impl FnMut(Remote<'_>) -> Result<T, Reason>,
    ) -> Result<T, Failures> {
        let mut failures = Failures::default();
        for (index, endpoint) in endpoints.iter().enumerate() {
            let remote = Remote { endpoint, repository, is_last: index + 1 == endpoints.len() };
            match ask(remote) {
                Ok(found) => {
                    failures.0.retain(|failure| failure.reason != Reason::NotFound);
                    lock(&self.passed_over).append(&failures);
                    return Ok(found);
                }
                Err(reason) => failures.push(remote.failure(reason)),
            }
            if self.client.job == Job::Pull && failures.end_the_pull() {
                return Err(failures);
            }
        }
        let route = self.client.route(&repository.registry);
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
