//! Certificates, made by openssl as an administrator would make them.

use std::path::{Path, PathBuf};

use super::network::HOSTS;
use crate::Ran;

const MAKE: &str = r#"
new="openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
leaf="-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE"
$new -subj /CN=test-ca -keyout ca.key -out ca.crt
$new -subj /CN=server -keyout server.key -out server.crt $leaf -addext "subjectAltName=$NAMES"
$new -subj /CN=client -keyout client.key -out client.crt $leaf
$new -subj /CN=own -keyout own.key -out own.crt -addext subjectAltName=DNS:registry.test
chmod 644 ./*.key
"#;

/// A folder with `NAME.crt` and `NAME.key` for `ca`, for the `server` and the `client` that it has
/// signed, and for `own`, which is registry.test and its own CA.
#[derive(Clone)]
pub struct Certificates(PathBuf);

impl Certificates {
    pub fn new(parent: &Path) -> Self {
        let folder = parent.join("certificates");
        std::fs::create_dir(&folder).unwrap();
        let names = HOSTS.map(|(name, _)| format!("DNS:{name}")).join(",");
        let mut command = std::process::Command::new("bash");
        Ran::of(command.args(["-ec", MAKE]).env("NAMES", names).current_dir(&folder)).success();
        Self(folder)
    }

    pub fn path(&self, file: &str) -> String {
        self.0.join(file).display().to_string()
    }
}
