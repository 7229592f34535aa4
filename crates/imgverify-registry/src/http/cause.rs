//! Turns the HTTP client's errors into reasons. Their own text can hold a signed URL.

use std::{error::Error, io};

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
    use rustls::{AlertDescription, CertificateError, Error::*};
    Reason::Certificate(match error {
        InvalidMessage(rustls::InvalidMessage::InvalidContentType) => return Reason::NotTls,
        // rustls gives `Other` for a certificate that is its own CA.
        InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::Other(_)) => {
            "its certificate is not signed by a trusted CA".into()
        }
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
