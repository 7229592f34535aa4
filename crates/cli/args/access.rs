//! How to reach registries, for `registry` and for `--fetch`.

use std::{path::PathBuf, time::Duration};

use clap::{ArgGroup, Args};
use imgverify::RegistryConfig;

use super::common::duration;

#[derive(Args)]
#[command(next_help_heading = "Registry options")]
pub struct Access {
    /// containerd's tree of hosts.toml files; repeatable [default: on a node, the daemon's own]
    #[arg(long, value_name = "DIR")]
    pub hosts_dir: Vec<PathBuf>,
    /// A k3s or rke2 registries.yaml
    #[arg(long, value_name = "FILE")]
    pub registries: Option<PathBuf>,
    /// A Docker config.json or a pull secret; repeatable [default: on a node, the kubelet's; else your Docker login]
    #[arg(long, value_name = "FILE")]
    pub auth_file: Vec<PathBuf>,
    /// Use HTTP where an address has no scheme. Loopback addresses do not need it
    #[arg(long)]
    pub plain_http: bool,
    /// The longest wait for an answer, or for the next bytes of one [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub registry_timeout: Option<Duration>,
}

/// Refuses these options without `flag`, as they would do nothing.
pub fn only_with(flag: &'static str) -> ArgGroup {
    let options = ["hosts_dir", "registries", "auth_file", "plain_http", "registry_timeout"];
    ArgGroup::new("registry_options").args(options).multiple(true).requires(flag)
}

impl Access {
    /// Reads the files that the options name.
    pub fn config(&self) -> imgverify::Result<RegistryConfig> {
        let mut config = RegistryConfig::default().plain_http(self.plain_http);
        for folder in &self.hosts_dir {
            config = config.hosts_dir(folder)?;
        }
        if let Some(file) = &self.registries {
            config = config.registries_file(file)?;
        }
        for file in &self.auth_file {
            config = config.auth_file(file)?;
        }
        if let Some(timeout) = self.registry_timeout {
            config = config.timeout(timeout);
        }
        Ok(config)
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.registries.iter().chain(&self.auth_file)
    }
}
