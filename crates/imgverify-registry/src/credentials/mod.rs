//! Finds the credentials of a host. Each is bound to a host by its key, and is given to no other.

mod docker;
mod login;
mod pattern;
mod program;
pub(crate) mod provider;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, sync::Mutex};

use imgverify_engine::{Run, run::parallel::lock};

use self::provider::Provider;
pub use self::{
    docker::AuthFile,
    login::{Credential, Login, Secret},
};

type HelperAnswer = Result<Option<Credential>, String>;

/// Every source of credentials.
#[derive(Default)]
pub struct Keychain {
    /// In the order in which they are tried.
    pub files: Vec<AuthFile>,
    pub providers: Vec<Provider>,
    /// Why a source could not be read. It matters only to a host that asks for credentials.
    pub problems: Vec<String>,
    /// By helper and host.
    helper_answers: Mutex<HashMap<(String, String), HelperAnswer>>,
}

/// The credentials to try for one repository.
#[derive(Default)]
pub struct Candidates {
    pub credentials: Vec<Credential>,
    /// Why there may be fewer than there should.
    pub problems: Vec<String>,
}

impl Keychain {
    /// Adds a file, or else the reason why it could not be read.
    pub fn add(&mut self, file: imgverify_engine::Result<AuthFile>) {
        match file {
            Ok(file) => self.files.push(file),
            Err(error) => self.problems.push(error.to_string()),
        }
    }

    /// The credentials for the repository `path` on `host`. It may run helpers and plugins.
    pub fn candidates(&self, run: &Run, host: &str, path: &str) -> Candidates {
        let mut answers = Vec::new();
        for file in &self.files {
            if let Some(helper) = file.helper(host) {
                answers.push(self.ask_helper(run, helper, host).map(Vec::from_iter));
            }
            answers.push(Ok(file.stored(host, path)));
        }
        for provider in &self.providers {
            answers.push(provider.credentials(run, host, path));
        }

        let mut found = Candidates { credentials: Vec::new(), problems: self.problems.clone() };
        for answer in answers {
            match answer {
                Ok(credentials) => {
                    for credential in credentials {
                        if found.credentials.iter().all(|known| known.secret != credential.secret) {
                            found.credentials.push(credential);
                        }
                    }
                }
                Err(problem) => found.problems.push(problem),
            }
        }
        found
    }

    fn ask_helper(&self, run: &Run, helper: &str, host: &str) -> HelperAnswer {
        let mut answers = lock(&self.helper_answers);
        let entry = answers.entry((helper.into(), host.into()));
        entry.or_insert_with(|| docker::ask_helper(run, helper, host)).clone()
    }
}
