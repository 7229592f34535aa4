//! How registries are reached: what the user has given, over what the node has.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    time::Duration,
};

use imgverify_engine::{Result, Run, fs::files::Files, oci::list, run::error, source::PullConfig};

use crate::{
    client::{Client, Job},
    config::{Hosts, hosts, inline::Inline, k3s::RegistriesFile},
    credentials::{AuthFile, Keychain, provider},
    http::{Environment, Http},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// How to reach registries: their mirrors, certificates and credentials.
///
/// A credential goes only to the host that it is for and to that host's token service, and appears
/// in no report, error or `Debug` output.
#[derive(Clone, Default)]
pub struct RegistryConfig {
    hosts_dirs: Vec<PathBuf>,
    registries_file: Option<RegistriesFile>,
    auth_files: Vec<AuthFile>,
    plain_http: bool,
    timeout: Option<Duration>,
}

impl fmt::Debug for RegistryConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryConfig")
            .field("hosts_dirs", &self.hosts_dirs)
            .field("registries_file", &self.registries_file.as_ref().map(|file| &file.path))
            .field("plain_http", &self.plain_http)
            .finish_non_exhaustive()
    }
}

impl RegistryConfig {
    /// Adds a tree of containerd's hosts.toml files. The first tree that has a registry decides.
    ///
    /// # Errors
    /// If the folder cannot be read, has no folder for any registry, or has an invalid file.
    pub fn hosts_dir(mut self, folder: impl AsRef<Path>) -> Result<Self> {
        let root = folder.as_ref();
        root.read_dir().map_err(error::reading(root))?;
        let hosts = Hosts::default();
        let mut folders = hosts.files.list(root);
        folders.retain(|folder| folder.is_dir());
        // Either mistake would leave every image to be checked on its own registry.
        if folders.is_empty() || root.join(hosts::FILE).exists() {
            let problem = "give the folder that has a folder for each registry, such as certs.d";
            return Err(error::input(root.display(), problem));
        }
        for folder in folders {
            hosts.read_file(&folder, "localhost")?;
        }
        self.hosts_dirs.push(root.into());
        Ok(self)
    }

    /// Takes mirrors, rewrites, certificates and credentials from a k3s or rke2 registries.yaml.
    /// For a registry that it covers, it displaces any [`hosts_dir`](Self::hosts_dir).
    ///
    /// # Errors
    /// If the file cannot be read, or is not such a file.
    pub fn registries_file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = RegistriesFile::parse(path, &list::read_text(path)?)?;
        file.credentials()?;
        self.registries_file = Some(file);
        Ok(self)
    }

    /// Adds the credentials of a Docker config.json, or of Kubernetes pull secrets in YAML or JSON.
    /// A credential helper that a config.json names is run once its host asks for a login.
    ///
    /// # Errors
    /// If the file cannot be read, or holds no credential.
    pub fn auth_file(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = AuthFile::parse(path, &list::read_text(path)?)?;
        if file.is_empty() {
            let problem = "it holds no credential; give a Docker config.json or a pull secret";
            return Err(error::input(path.display(), problem));
        }
        self.auth_files.push(file);
        Ok(self)
    }

    /// Uses plain HTTP for every host whose address has no scheme. Loopback hosts do not need it.
    #[must_use]
    pub fn plain_http(mut self, plain_http: bool) -> Self {
        self.plain_http = plain_http;
        self
    }

    /// Sets the longest wait for an answer, or for the next bytes of one. The default is 30 seconds.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        // An instant that far ahead cannot overflow.
        self.timeout = Some(timeout.min(Duration::from_secs(u32::MAX.into())));
        self
    }

    fn given_hosts(&self) -> Hosts {
        Hosts {
            registries_file: self.registries_file.clone(),
            roots: self.hosts_dirs.clone(),
            plain_http: self.plain_http,
            ..Hosts::default()
        }
    }

    fn given_keychain(&self) -> Keychain {
        let mut keychain = Keychain::default();
        keychain.files = self.auth_files.clone();
        if let Some(file) = &self.registries_file {
            keychain.add(file.credentials());
        }
        keychain
    }

    /// The client that checks what a registry holds. With no auth file, it has the caller's Docker login.
    pub(crate) fn client_for_check<'a>(&self, run: &'a Run) -> Client<'a> {
        let mut keychain = self.given_keychain();
        let folder = std::env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
        let folder =
            folder.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")));
        if let Some(folder) = folder
            && self.auth_files.is_empty()
            && let Some(file) = read_auth_file(&Files::default(), &folder.join("config.json"))
        {
            keychain.add(file);
        }
        let hosts = Hosts { mirrors_only: true, ..self.given_hosts() };
        let environment = Environment::over(Default::default());
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let http = Http::new(Files::default(), Files::default(), environment, timeout);
        Client::new(run, Job::Pull, http, hosts, keychain)
    }

    /// The client that pulls as `node` would. Hosts that were given displace the node's own.
    pub(crate) fn client_for_node<'a>(
        &self,
        run: &'a Run,
        node: PullConfig,
    ) -> Result<Client<'a>, String> {
        let inline = Inline::decode(node.registry_table)?;
        let mut keychain = self.given_keychain();
        // As on the node, the kubelet's credentials come before containerd's.
        let mut kubelet_files = node.auth_files.iter();
        if let Some(file) = kubelet_files.find_map(|path| read_auth_file(&node.host_files, path)) {
            keychain.add(file.map(AuthFile::without_helpers));
        }
        if let Some(paths) = &node.providers {
            match provider::read(&node.host_files, paths, &node.kubelet_environment) {
                Ok(providers) => keychain.providers = providers,
                Err(error) => keychain.problems.push(error.to_string()),
            }
        }
        keychain.add(AuthFile::from_logins("containerd's config", inline.logins()));

        let mut hosts = self.given_hosts();
        if self.hosts_dirs.is_empty() && self.registries_file.is_none() {
            hosts = Hosts {
                roots: node.hosts_dirs,
                inline,
                docker: node.docker,
                files: node.daemon_files,
                k3s: node.k3s,
                version_1: node.version_1,
                ..hosts
            };
        }
        let environment = Environment::over(node.environment);
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let http = Http::new(hosts.files.clone(), node.host_files, environment, timeout);
        Ok(Client::new(run, Job::Fetch, http, hosts, keychain))
    }
}

/// `None` if there is no such file.
fn read_auth_file(files: &Files, path: &Path) -> Option<Result<AuthFile>> {
    match files.read_text(path) {
        Ok(text) => Some(AuthFile::parse(path, &text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => Some(Err(error::reading(path)(error))),
    }
}
