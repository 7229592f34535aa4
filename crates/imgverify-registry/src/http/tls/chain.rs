//! Judges a server's certificate as Go does.
//!
//! webpki builds and checks the chain. It refuses some extensions that Go accepts, and asks less of
//! a root than Go does.

use std::sync::Arc;

use rustls::{
    CertificateError, Error, OtherError, RootCertStore,
    client::{verify_server_cert_signed_by_trust_anchor, verify_server_name},
    pki_types::{
        AlgorithmIdentifier, CertificateDer, InvalidSignature, ServerName,
        SignatureVerificationAlgorithm, UnixTime,
    },
    server::ParsedCertificate,
};
use x509_cert::{
    certificate::{CertificateInner, Raw, TbsCertificateInner, Version},
    der::{
        Decode, Encode,
        oid::{AssociatedOid, db::rfc5280},
    },
    ext::{
        Extension,
        pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName, name::GeneralName},
    },
};

use super::curves::PROVIDER;

/// Why Go refuses a certificate, where rustls has no word for it.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("its certificate has no subjectAltName, so containerd refuses it too")]
    NoNames,
    #[error(
        "the certificate of its CA is out of date or may not sign, so containerd refuses it too"
    )]
    UnfitRoot,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        CertificateError::Other(OtherError(Arc::new(refusal))).into()
    }
}

/// The certificates that a connection trusts.
#[derive(Debug)]
pub struct Trust {
    all: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    /// Those that Go does not take as the end of a chain.
    unfit_roots: RootCertStore,
}

impl Trust {
    pub fn new(all: Vec<CertificateDer<'static>>) -> Self {
        let (mut roots, mut unfit_roots) = (RootCertStore::empty(), RootCertStore::empty());
        for certificate in &all {
            let is_fit = fields_of(certificate).is_none_or(|fields| can_sign_now(&fields));
            let store = if is_fit { &mut roots } else { &mut unfit_roots };
            store.add_parsable_certificates([certificate.clone()]);
        }
        Self { all, roots, unfit_roots }
    }

    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Error> {
        use CertificateError::UnknownIssuer;

        verify_name(leaf, name)?;
        // A leaf that is trusted itself needs no issuer. webpki checks all else before that.
        if self.all.contains(leaf) {
            return match verify_chain(leaf, &[], &RootCertStore::empty(), now) {
                Err(Error::InvalidCertificate(UnknownIssuer)) => Ok(()),
                result => result,
            };
        }
        match verify_chain(leaf, intermediates, &self.roots, now) {
            Err(_) if verify_chain(leaf, intermediates, &self.unfit_roots, now).is_ok() => {
                Err(Refusal::UnfitRoot.into())
            }
            result => result,
        }
    }
}

type Fields = TbsCertificateInner<Raw>;

fn fields_of(certificate: &[u8]) -> Option<Fields> {
    Some(CertificateInner::<Raw>::from_der(certificate).ok()?.tbs_certificate().clone())
}

fn extension<'a, T: Decode<'a> + AssociatedOid>(fields: &'a Fields) -> Option<T> {
    Some(fields.get_extension().ok()??.1)
}

fn can_sign_now(root: &Fields) -> bool {
    let validity = root.validity();
    let life = validity.not_before.to_unix_duration()..=validity.not_after.to_unix_duration();
    let is_authority = root.version() != Version::V3
        || extension::<BasicConstraints>(root).is_some_and(|constraints| constraints.ca);
    life.contains(&std::time::Duration::from_secs(UnixTime::now().as_secs()))
        && is_authority
        && extension::<KeyUsage>(root).is_none_or(|usage| usage.key_cert_sign())
}

fn verify_name(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> Result<(), Error> {
    if let Some(fields) = fields_of(leaf) {
        let mut extensions = fields.extensions().into_iter().flatten();
        if !extensions.any(|extension| extension.extn_id == SubjectAltName::OID) {
            return Err(Refusal::NoNames.into());
        }
        // webpki takes no wildcard on a single label, such as `*.internal`.
        if let ServerName::DnsName(host) = name
            && let Some((_, domain)) = host.as_ref().split_once('.')
            && let Some(SubjectAltName(names)) = extension(&fields)
        {
            for own in names {
                if let GeneralName::DnsName(own) = own
                    && own.as_str().eq_ignore_ascii_case(&format!("*.{domain}"))
                {
                    return Ok(());
                }
            }
        }
    }
    verify_server_name(&ParsedCertificate::try_from(&Masked::new(leaf, true).masked)?, name)
}

fn verify_chain(
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    roots: &RootCertStore,
    now: UnixTime,
) -> Result<(), Error> {
    let mut chain = vec![Masked::new(leaf, true)];
    chain.extend(intermediates.iter().map(|certificate| Masked::new(certificate, false)));
    let masked: Vec<_> = chain.iter().map(|each| each.masked.clone()).collect();
    let algorithms = PROVIDER.signature_verification_algorithms.all.iter();
    let algorithms: Vec<_> =
        algorithms.map(|algorithm| OverOriginal { algorithm: *algorithm, chain: &chain }).collect();
    let algorithms: Vec<_> =
        algorithms.iter().map(|each| each as &dyn SignatureVerificationAlgorithm).collect();
    let leaf = ParsedCertificate::try_from(&masked[0])?;
    verify_server_cert_signed_by_trust_anchor(&leaf, roots, &masked[1..], now, &algorithms)
}

/// A certificate, and a copy in which the extensions that do not restrict it in Go are renamed to
/// one that webpki ignores. All else keeps its place.
#[derive(Debug)]
pub struct Masked<'a> {
    original: &'a [u8],
    pub masked: CertificateDer<'static>,
}

impl<'a> Masked<'a> {
    pub fn new(original: &'a [u8], is_leaf: bool) -> Self {
        let mut masked = original.to_vec();
        let fields = fields_of(original);
        for extension in fields.iter().filter_map(Fields::extensions).flatten() {
            if is_no_restriction(extension, is_leaf) {
                mask(&mut masked, extension);
            }
        }
        Self { original, masked: masked.into() }
    }
}

fn is_no_restriction(extension: &Extension, is_leaf: bool) -> bool {
    match extension.extn_id {
        // `openssl req -x509` gives every certificate CA:TRUE.
        BasicConstraints::OID => is_leaf,
        ExtendedKeyUsage::OID => ExtendedKeyUsage::from_der(extension.extn_value.as_bytes())
            .is_ok_and(|usages| usages.0.contains(&rfc5280::ANY_EXTENDED_KEY_USAGE)),
        rfc5280::ID_CE_CERTIFICATE_POLICIES => true,
        _ => false,
    }
}

/// Makes `extension` the unassigned 2.5.29.127, and not critical.
fn mask(certificate: &mut [u8], extension: &Extension) -> Option<()> {
    /// The tag, the length and the first bytes of an identifier below 2.5.29.
    const IDENTIFIER: [u8; 4] = [0x06, 0x03, 0x55, 0x1d];

    let encoded = extension.to_der().ok()?;
    let start = position(certificate, &encoded)?;
    // A copy of these bytes inside a name must not be changed in its place.
    if position(&certificate[start + 1..], &encoded).is_some() {
        return None;
    }
    let last_arc = start + position(&encoded, &IDENTIFIER)? + IDENTIFIER.len();
    certificate[last_arc] = 127;
    if extension.critical {
        // The value of the boolean, after its tag and length.
        certificate[last_arc + 3] = 0;
    }
    Some(())
}

fn position(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len().max(1)).position(|window| window == part)
}

/// Checks the signature of a masked certificate over the bytes that were really signed.
#[derive(Debug)]
struct OverOriginal<'a> {
    algorithm: &'static dyn SignatureVerificationAlgorithm,
    chain: &'a [Masked<'a>],
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        /// The signed part follows the certificate's own tag and length, which take at most this.
        const HEADER: usize = 6;

        for Masked { original, masked } in self.chain {
            let front = &masked[..masked.len().min(HEADER + message.len())];
            if let Some(start) = position(front, message) {
                let signed = &original[start..start + message.len()];
                return self.algorithm.verify_signature(key, signed, signature);
            }
        }
        Err(InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
