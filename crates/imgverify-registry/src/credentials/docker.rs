//! Docker's config.json, its older .dockercfg, and the pull secrets that wrap them.

use std::{collections::BTreeMap, path::Path, process::Command};

use imgverify_engine::{Result, Run, run::error};
use serde::Deserialize;
use serde_saphyr::options::DuplicateKeyPolicy;

use super::{
    login::{self, Credential, Login, Secret},
    pattern::Pattern,
    program,
};
use crate::{decode, repository};

/// The credentials of one file.
#[derive(Clone, Default)]
pub struct AuthFile {
    /// The most specific pattern comes first.
    entries: Vec<(Pattern, Credential)>,
    /// The names of `docker-credential-` programs, for single hosts and for all the others.
    helpers: Vec<(Pattern, String)>,
    default_helper: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Document {
    auths: Option<BTreeMap<String, Login>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
    kind: Option<String>,
    items: Option<Vec<Document>>,
    data: Option<SecretData>,
    string_data: Option<SecretData>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SecretData {
    #[serde(rename = ".dockerconfigjson")]
    config: Option<String>,
    #[serde(rename = ".dockercfg")]
    old_config: Option<String>,
}

impl Document {
    /// Collects the Docker configs of this pull secret, or of all that this List holds.
    fn pull_secrets(self, found: &mut Vec<Option<String>>) {
        let config =
            |data: Option<SecretData>| data.and_then(|data| data.config.or(data.old_config));
        if let Some(plain) = config(self.string_data) {
            found.push(Some(plain));
        } else if let Some(encoded) = config(self.data) {
            found.push(login::decode_base64(&encoded));
        }
        for item in self.items.unwrap_or_default() {
            item.pull_secrets(found);
        }
    }
}

impl AuthFile {
    /// The credentials that the settings file `source` gives for each host.
    pub fn from_logins<'a>(
        source: &str,
        logins: impl IntoIterator<Item = (&'a str, &'a Login)>,
    ) -> Result<Self> {
        let mut entries = Vec::new();
        for (key, login) in logins {
            if let Some(secret) = login.secret().map_err(|why| error::input(source, why))? {
                entries.push((Pattern::new(key), Credential { secret, source: source.into() }));
            }
        }
        entries.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.specificity()));
        Ok(Self { entries, ..Self::default() })
    }

    /// Parses any of the three forms. Only a config.json can name helpers.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let is_json = text.trim_start().starts_with('{') && !text.contains("\n---");
        let mut documents: Vec<Document> = if is_json {
            vec![decode::json(path, text)?]
        } else {
            decode::yaml(path, text, DuplicateKeyPolicy::LastWins)?
        };
        if documents.iter().all(|document| document.kind.is_none()) {
            return Self::from_config(path, text, documents.pop().unwrap_or_default());
        }
        let mut configs = Vec::new();
        for document in documents {
            document.pull_secrets(&mut configs);
        }
        let configs: Option<Vec<String>> = configs.into_iter().collect();
        let Some(configs) = configs.filter(|configs| !configs.is_empty()) else {
            let problem = "it has no .dockerconfigjson in base64; give one pull secret or more";
            return Err(error::input(path.display(), problem));
        };
        let mut file = Self::default();
        for config in configs {
            let secret = Self::from_config(path, &config, decode::json(path, &config)?)?;
            file.entries.extend(secret.entries);
        }
        file.entries.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.specificity()));
        Ok(file)
    }

    fn from_config(path: &Path, text: &str, document: Document) -> Result<Self> {
        // A .dockercfg is only the table of hosts.
        let logins: BTreeMap<String, Login> =
            document.auths.or_else(|| serde_json::from_str(text).ok()).unwrap_or_default();
        let logins = logins.iter().map(|(key, login)| (key.as_str(), login));
        let mut file = Self::from_logins(&path.display().to_string(), logins)?;
        for (host, helper) in document.cred_helpers.unwrap_or_default() {
            file.helpers.push((Pattern::new(&host), helper));
        }
        file.default_helper = document.creds_store;
        Ok(file)
    }

    pub fn without_helpers(self) -> Self {
        Self { entries: self.entries, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.helpers.is_empty() && self.default_helper.is_none()
    }

    /// The credentials that it holds itself for the repository `path` on `host`.
    pub fn stored(&self, host: &str, path: &str) -> Vec<Credential> {
        let matching = self.entries.iter().filter(|(pattern, _)| pattern.matches(host, path));
        matching.map(|(_, credential)| credential.clone()).collect()
    }

    /// The helper that holds the credential of `host`.
    pub fn helper(&self, host: &str) -> Option<&str> {
        let own = self.helpers.iter().find(|(pattern, _)| pattern.matches(host, ""));
        let name = own.map(|(_, name)| name).or(self.default_helper.as_ref())?;
        (!name.is_empty()).then_some(name)
    }
}

/// Asks `docker-credential-NAME`, which is found on the PATH, for the credential of `host`.
pub fn ask_helper(run: &Run, name: &str, host: &str) -> Result<Option<Credential>, String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Answer {
        username: String,
        secret: String,
    }

    let source = format!("docker-credential-{name}");
    if name.contains('/') {
        return Err(format!("{source} is not the name of a program"));
    }
    let hub = repository::canonical(host) == repository::HUB;
    let server = if hub { "https://index.docker.io/v1/" } else { host };
    let (status, output) = program::run(run, Command::new(&source).arg("get"), server)
        .map_err(|problem| format!("{source} {problem}"))?;
    // The protocol has no other way to say that it holds none.
    if output.starts_with(b"credentials not found") {
        return Ok(None);
    }
    if !status.success() {
        return Err(format!("{source} failed with {status}"));
    }
    let answer: Answer =
        serde_json::from_slice(&output).map_err(|_| format!("{source} gave an invalid answer"))?;
    let secret = match answer.username.as_str() {
        _ if answer.secret.is_empty() => return Ok(None),
        "<token>" => Secret::IdentityToken(answer.secret),
        _ => Secret::Password { user: answer.username, password: answer.secret },
    };
    Ok(Some(Credential { secret, source }))
}
