//! Whom a connection trusts, and which certificate it shows.

mod chain;
mod curves;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use imgverify_engine::fs::files::Files;
use rustls::{
    ClientConfig, DigitallySignedStruct, InconsistentKeys, SignatureScheme,
    client::{
        ResolvesClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    sign::CertifiedKey,
};

pub use self::chain::Refusal;
use self::{
    chain::{Masked, Trust},
    curves::PROVIDER,
};
use super::environment::Environment;
use crate::config::endpoint::Tls;

type Certificate = CertificateDer<'static>;

/// Where Go looks for the system's CAs: the first of these files, and all in these folders.
const BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const FOLDERS: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

/// The CAs of the system that `files` shows. The release image has none of its own.
pub fn system_authorities(files: &Files, environment: &Environment) -> Vec<Certificate> {
    let bundle = environment.get("SSL_CERT_FILE");
    let bundle = bundle.or_else(|| BUNDLES.into_iter().find(|path| files.exists(Path::new(path))));
    let mut paths = Vec::from_iter(bundle.map(PathBuf::from));
    for folder in environment.get("SSL_CERT_DIR").unwrap_or(FOLDERS).split(':') {
        paths.extend(files.list(Path::new(folder)));
    }
    let mut found = Vec::new();
    for path in paths {
        found.extend(read_certificates(files, &path).unwrap_or_default());
    }
    found.sort_by(|one, other| one[..].cmp(&other[..]));
    found.dedup();
    found
}

fn read_pem(files: &Files, path: &Path) -> Result<String, String> {
    files.read_text(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn read_certificates(files: &Files, path: &Path) -> Result<Vec<Certificate>, String> {
    let text = read_pem(files, path)?;
    let found: Vec<_> = Certificate::pem_slice_iter(text.as_bytes()).flatten().collect();
    if found.is_empty() {
        return Err(format!("{} holds no PEM certificate", path.display()));
    }
    Ok(found)
}

fn read_client(
    files: &Files,
    (certificate, key_file): &(PathBuf, PathBuf),
) -> Result<Arc<CertifiedKey>, String> {
    let chain = read_certificates(files, certificate)?;
    // The parser's own error can quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(read_pem(files, key_file)?.as_bytes())
        .map_err(|_| format!("{} holds no unencrypted PEM key", key_file.display()))?;
    let key = curves::signing_key(key);
    let key = key.ok_or_else(|| {
        format!(
            "{} holds no ECDSA or Ed25519 key, nor an RSA key of 2048 to 4096 bits",
            key_file.display()
        )
    })?;
    // `from_der` would refuse a version 1 certificate, which `openssl x509 -req` makes and Go takes.
    let pair = CertifiedKey::new(chain, key);
    if pair.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err(format!("{} is not the key of {}", key_file.display(), certificate.display()));
    }
    Ok(Arc::new(pair))
}

/// The configuration for `tls`, whose paths are those of `files`.
pub fn configure(tls: &Tls, files: &Files, system: &[Certificate]) -> Result<ClientConfig, String> {
    let mut trusted = system.to_vec();
    for path in &tls.authorities {
        trusted.extend(read_certificates(files, path)?);
    }
    let algorithms = PROVIDER.signature_verification_algorithms;
    let verifier = Verifier { trust: Trust::new(trusted), skip: tls.skip_verify, algorithms };

    let mut clients = Vec::new();
    for pair in &tls.clients {
        clients.push(read_client(files, pair)?);
    }
    Ok(ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(Arc::new(Clients(clients))))
}

#[derive(Debug)]
struct Verifier {
    trust: Trust,
    skip: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.skip {
            self.trust.verify(own, intermediates, name, now)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.skip {
            return Ok(HandshakeSignatureValid::assertion());
        }
        let leaf = Masked::new(certificate, true);
        crypto::verify_tls12_signature(message, &leaf.masked, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // rustls cannot parse the version 1 certificates that `skip_verify` is often set for.
        if self.skip {
            return Ok(HandshakeSignatureValid::assertion());
        }
        let leaf = Masked::new(certificate, true);
        crypto::verify_tls13_signature(message, &leaf.masked, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// The client certificates of one host.
#[derive(Debug)]
struct Clients(Vec<Arc<CertifiedKey>>);

impl ResolvesClientCert for Clients {
    /// The first whose chain holds the name of a CA that the server accepts, or else the first.
    fn resolve(&self, accepted: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        for client in &self.0 {
            for name in accepted.iter().filter(|name| !name.is_empty()) {
                let holds = |der: &Certificate| der.windows(name.len()).any(|part| part == *name);
                if client.cert.iter().any(holds) {
                    return Some(client.clone());
                }
            }
        }
        self.0.first().cloned()
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}
