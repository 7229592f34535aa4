//! A credential, and the four keys with which every settings file writes one.

use base64::{
    Engine,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use serde::Deserialize;

/// It has no `Debug`, so that it cannot reach a message.
#[derive(Clone, PartialEq, Eq)]
pub enum Secret {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth refresh token, which Docker calls an identity token.
    IdentityToken(String),
    /// A bearer token that the registry takes as it is.
    RegistryToken(String),
}

#[derive(Clone)]
pub struct Credential {
    pub secret: Secret,
    /// The file or program that gave it, for messages.
    pub source: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Login {
    #[serde(alias = "Username")]
    username: Option<String>,
    #[serde(alias = "Password")]
    password: Option<String>,
    /// `user:password` in base64.
    auth: Option<String>,
    #[serde(alias = "identity_token")]
    identitytoken: Option<String>,
    registrytoken: Option<String>,
}

/// Decodes base64 text, with or without padding and line breaks.
pub fn decode_base64(text: &str) -> Option<String> {
    let config =
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let packed: String = text.split_whitespace().collect();
    let bytes = GeneralPurpose::new(&base64::alphabet::STANDARD, config).decode(packed).ok()?;
    String::from_utf8(bytes).ok()
}

impl Login {
    /// Its secret, or `None` if it is empty, as Docker leaves the entries that a helper holds.
    pub fn secret(&self) -> Result<Option<Secret>, &'static str> {
        let given = |field: &Option<String>| field.clone().filter(|text| !text.is_empty());
        if let Some(token) = given(&self.identitytoken) {
            return Ok(Some(Secret::IdentityToken(token)));
        }
        if let Some(token) = given(&self.registrytoken) {
            return Ok(Some(Secret::RegistryToken(token)));
        }
        if let (Some(user), Some(password)) = (given(&self.username), given(&self.password)) {
            return Ok(Some(Secret::Password { user, password }));
        }
        let Some(encoded) = given(&self.auth) else { return Ok(None) };
        let decoded = decode_base64(&encoded).unwrap_or_default();
        let (user, password) =
            decoded.split_once(':').ok_or("an auth is not user:password in base64")?;
        // `echo user:password | base64` adds a line break.
        let password = password.trim_end_matches(['\0', '\r', '\n']);
        Ok(Some(Secret::Password { user: user.into(), password: password.into() }))
    }
}
