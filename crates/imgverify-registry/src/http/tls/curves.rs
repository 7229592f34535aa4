//! What Go's TLS has and ring lacks: the curve P-521, and ECDSA with SHA-512.

use std::sync::{Arc, LazyLock};

use p521::{
    SecretKey,
    ecdsa::signature::{Signer as _, hazmat::PrehashVerifier},
    elliptic_curve::sec1::ToSec1Point,
};
use rustls::{
    Error, NamedGroup, PeerMisbehaved, SignatureAlgorithm, SignatureScheme,
    crypto::{
        self, ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup,
        WebPkiSupportedAlgorithms,
    },
    pki_types::{
        AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm,
        alg_id,
    },
    sign::{Signer, SigningKey},
};
use sha2::{Digest, Sha256, Sha384, Sha512};

/// ring's algorithms, and these.
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    // ring is linked already, and what is deprecated is only its lack of post-quantum key exchange.
    #[allow(deprecated)]
    let mut provider = crypto::ring::default_provider();
    // In TLS 1.2 a server may use its P-521 key only if the client offers that group.
    provider.kx_groups.push(&P521Group);

    let own = provider.signature_verification_algorithms;
    let (mut all, mut mapping) = (own.all.to_vec(), own.mapping.to_vec());
    mapping.push((SignatureScheme::ECDSA_NISTP521_SHA512, &[]));
    for added in &ADDED {
        all.push(added);
        for (scheme, algorithms) in &mut mapping {
            // TLS 1.3 takes only the first, and in TLS 1.2 a scheme does not fix the curve.
            if *scheme == added.hash.scheme() {
                *algorithms = [*algorithms, &[added]].concat().leak();
            }
        }
    }
    provider.signature_verification_algorithms =
        WebPkiSupportedAlgorithms { all: all.leak(), mapping: mapping.leak() };
    provider.into()
});

static ADDED: [Ecdsa; 5] = [
    Ecdsa { curve: Curve::P521, hash: Hash::Sha512 },
    Ecdsa { curve: Curve::P521, hash: Hash::Sha384 },
    Ecdsa { curve: Curve::P521, hash: Hash::Sha256 },
    Ecdsa { curve: Curve::P384, hash: Hash::Sha512 },
    Ecdsa { curve: Curve::P256, hash: Hash::Sha512 },
];

#[derive(Debug)]
struct Ecdsa {
    curve: Curve,
    hash: Hash,
}

#[derive(Debug)]
enum Curve {
    P256,
    P384,
    P521,
}

#[derive(Debug)]
enum Hash {
    Sha256,
    Sha384,
    Sha512,
}

impl Hash {
    fn scheme(&self) -> SignatureScheme {
        match self {
            Self::Sha256 => SignatureScheme::ECDSA_NISTP256_SHA256,
            Self::Sha384 => SignatureScheme::ECDSA_NISTP384_SHA384,
            Self::Sha512 => SignatureScheme::ECDSA_NISTP521_SHA512,
        }
    }
}

impl Ecdsa {
    fn verify(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), p521::ecdsa::Error> {
        let hash = match self.hash {
            Hash::Sha256 => Sha256::digest(message).to_vec(),
            Hash::Sha384 => Sha384::digest(message).to_vec(),
            Hash::Sha512 => Sha512::digest(message).to_vec(),
        };
        match self.curve {
            Curve::P256 => p256::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&hash, &p256::ecdsa::Signature::from_der(signature)?),
            Curve::P384 => p384::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&hash, &p384::ecdsa::Signature::from_der(signature)?),
            Curve::P521 => p521::ecdsa::VerifyingKey::from_sec1_bytes(key)?
                .verify_prehash(&hash, &p521::ecdsa::Signature::from_der(signature)?),
        }
    }
}

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        self.verify(key, message, signature).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self.curve {
            Curve::P256 => alg_id::ECDSA_P256,
            Curve::P384 => alg_id::ECDSA_P384,
            Curve::P521 => alg_id::ECDSA_P521,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        match self.hash {
            Hash::Sha256 => alg_id::ECDSA_SHA256,
            Hash::Sha384 => alg_id::ECDSA_SHA384,
            Hash::Sha512 => alg_id::ECDSA_SHA512,
        }
    }
}

#[derive(Debug)]
struct P521Group;

impl SupportedKxGroup for P521Group {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        // 521 bits.
        let mut bytes = [0; 66];
        PROVIDER.secure_random.fill(&mut bytes)?;
        bytes[0] &= 1;
        let secret = SecretKey::from_slice(&bytes).map_err(|_| Error::FailedToGetRandomBytes)?;
        let public = secret.public_key().to_sec1_point(false).as_bytes().to_vec();
        Ok(Box::new(P521Exchange { secret, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct P521Exchange {
    secret: SecretKey,
    public: Vec<u8>,
}

impl ActiveKeyExchange for P521Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        let peer = p521::PublicKey::from_sec1_bytes(peer);
        let shared =
            self.secret.diffie_hellman(&peer.map_err(|_| PeerMisbehaved::InvalidKeyShare)?);
        Ok(SharedSecret::from(&shared.raw_secret_bytes()[..]))
    }

    fn pub_key(&self) -> &[u8] {
        &self.public
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

/// A client's key, if it is of a kind that can sign.
pub fn signing_key(key: PrivateKeyDer<'static>) -> Option<Arc<dyn SigningKey>> {
    let secret = SecretKey::from_der(key.secret_der());
    match PROVIDER.key_provider.load_private_key(key) {
        Ok(key) => Some(key),
        Err(_) => Some(Arc::new(P521Key(secret.ok()?.into()))),
    }
}

#[derive(Clone, Debug)]
struct P521Key(p521::ecdsa::SigningKey);

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        if offered.contains(&self.scheme()) { Some(Box::new(self.clone())) } else { None }
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: p521::ecdsa::Signature =
            self.0.try_sign(message).map_err(|error| Error::General(error.to_string()))?;
        Ok(signature.to_der().as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}
