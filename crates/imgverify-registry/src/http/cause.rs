//! Turns the HTTP client's errors into reasons. Their own text can hold a signed URL.

use std::{error::Error, io};

use super::tls::Refusal;
use crate::failure::Reason;

/// The reason why a request got no answer.
pub fn of_request(error: &reqwest::Error, proxy: Option<&str>) -> Reason {
    if error.is_timeout() && !error.is_connect() {
        return Reason::Timeout;
    }
    let innermost = innermost(error);
    if let Some(error) = innermost.downcast_ref::<rustls::Error>() {
        return of_tls(error);
    }
    if !error.is_connect() {
        return Reason::Cut(words(innermost));
    }
    let why = if error.is_timeout() { "timed out".into() } else { words(innermost) };
    match proxy {
        Some(proxy) => Reason::Connect(format!("{why} (a proxy is set: {proxy})")),
        None => Reason::Connect(why),
    }
}

/// The reason why a body ended early.
pub fn of_body(error: &io::Error) -> Reason {
    let inner = error.get_ref().and_then(|inner| inner.downcast_ref::<reqwest::Error>());
    if error.kind() == io::ErrorKind::TimedOut || inner.is_some_and(reqwest::Error::is_timeout) {
        return Reason::Timeout;
    }
    Reason::Cut(words(innermost(error)))
}

fn of_tls(error: &rustls::Error) -> Reason {
    use rustls::{AlertDescription, CertificateError::*, Error::*};
    Reason::Certificate(match error {
        InvalidMessage(rustls::InvalidMessage::InvalidContentType) => return Reason::NotTls,
        InvalidCertificate(UnknownIssuer) => "its certificate is not signed by a trusted CA".into(),
        InvalidCertificate(rustls::CertificateError::Other(other)) => {
            match other.0.downcast_ref::<Refusal>() {
                Some(refusal) => refusal.to_string(),
                None => format!("its chain of certificates is invalid ({other})"),
            }
        }
        InvalidCertificate(Expired | ExpiredContext { .. }) => "its certificate has expired".into(),
        InvalidCertificate(NotValidYet | NotValidYetContext { .. }) => {
            "its certificate is not valid yet, by this machine's clock".into()
        }
        InvalidCertificate(BadSignature) => {
            "a signature is not that of the trusted CA, or is by an RSA key of under 2048 bits, \
             which containerd takes and imgverify cannot check"
                .into()
        }
        InvalidCertificate(
            UnsupportedSignatureAlgorithmContext { .. }
            | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => "a certificate is signed with SHA-1 or another algorithm that is not supported".into(),
        PeerIncompatible(_)
        | AlertReceived(
            AlertDescription::HandshakeFailure
            | AlertDescription::InsufficientSecurity
            | AlertDescription::ProtocolVersion,
        ) => "it wants a client certificate, or a kind of TLS that imgverify lacks: \
              that has versions 1.2 and 1.3, with ECDHE and AES-GCM or ChaCha20"
            .into(),
        AlertReceived(
            AlertDescription::CertificateRequired
            | AlertDescription::BadCertificate
            | AlertDescription::UnknownCA,
        ) => "it asks for a client certificate that it trusts".into(),
        other => other.to_string(),
    })
}

fn innermost<'a>(mut error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    loop {
        // The `source` of an `io::Error` skips the error that it wraps.
        let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        match (wrapped, error.source()) {
            (Some(inner), _) => error = inner,
            (None, Some(source)) => error = source,
            (None, None) => return error,
        }
    }
}

fn words(error: &(dyn Error + 'static)) -> String {
    if error.is::<reqwest::Error>() { "the request failed".into() } else { error.to_string() }
}
