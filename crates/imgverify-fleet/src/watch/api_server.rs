//! The Kubernetes API, as a pod reaches it with its service account.

use std::{fs, path::Path, time::Duration};

use reqwest::{
    Certificate, Method, StatusCode, Url, blocking::Client, header::CONTENT_TYPE, redirect::Policy,
};
use serde_json::Value;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const TIMEOUT: Duration = Duration::from_secs(10);

/// Why Events cannot be written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ApiError {
    /// The environment names no API server.
    #[error("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT name no server; run it in a pod")]
    NotInPod,
    /// This file of the service account cannot be read.
    #[error("cannot read {SERVICE_ACCOUNT}/{0}: {1}; give the pod its service account's token")]
    Account(&'static str, std::io::Error),
    /// The request did not get through.
    #[error("{}", with_causes(.0))]
    Transport(#[from] reqwest::Error),
    /// The server refused it.
    #[error("the API server answered {status}: {message}")]
    Refused {
        /// The HTTP status.
        status: StatusCode,
        /// The reason that it gave.
        message: String,
    },
}

#[derive(Debug)]
pub struct ApiServer {
    client: Client,
    url: Url,
}

impl ApiServer {
    pub fn in_cluster() -> Result<Self, ApiError> {
        let variable = |name| std::env::var(name).map_err(|_| ApiError::NotInPod);
        let mut host = variable("KUBERNETES_SERVICE_HOST")?;
        if host.contains(':') {
            host = format!("[{host}]");
        }
        let url = format!("https://{host}:{}", variable("KUBERNETES_SERVICE_PORT")?);
        // This fails only if a provider is installed already.
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, which no API server demands"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .tls_certs_only(Certificate::from_pem_bundle(account_file("ca.crt")?.as_bytes())?)
            // A proxy in the environment is meant for registries, and must not see the token.
            .no_proxy()
            .redirect(Policy::none())
            .timeout(TIMEOUT)
            .build()?;
        Ok(Self { client, url: url.parse().map_err(|_| ApiError::NotInPod)? })
    }

    pub fn create(&self, path: &[&str], object: &Value) -> Result<(), ApiError> {
        self.send(Method::POST, path, "application/json", object)
    }

    pub fn patch(&self, path: &[&str], fields: &Value) -> Result<(), ApiError> {
        self.send(Method::PATCH, path, "application/merge-patch+json", fields)
    }

    fn send(
        &self,
        method: Method,
        path: &[&str],
        kind: &str,
        body: &Value,
    ) -> Result<(), ApiError> {
        let mut url = self.url.clone();
        url.path_segments_mut().map_err(|()| ApiError::NotInPod)?.clear().extend(path);
        // The kubelet renews the token, so it is read each time.
        let token = account_file("token")?;
        let request = self.client.request(method, url).bearer_auth(token.trim());
        let response = request.header(CONTENT_TYPE, kind).body(body.to_string()).send()?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let answer: Value = serde_json::from_slice(&response.bytes()?).unwrap_or_default();
        let message = answer["message"].as_str().unwrap_or("it gave no reason").into();
        Err(ApiError::Refused { status, message })
    }
}

fn account_file(name: &'static str) -> Result<String, ApiError> {
    fs::read_to_string(Path::new(SERVICE_ACCOUNT).join(name))
        .map_err(|error| ApiError::Account(name, error))
}

/// reqwest keeps the reason, such as a refused connection, in the error's sources.
fn with_causes(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", with_causes(cause)),
        None => error.to_string(),
    }
}
