//! JSON decoded as Go decodes it, since that is what containerd accepts.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::report::text;

/// Decodes one document. Keys match in any case, so `T` must spell them in lower case; `null`
/// is an absent field; and a repeated key keeps its last value.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let value = serde_json::from_str(&String::from_utf8_lossy(bytes));
    typed(value.map_err(|error| error.to_string())?)
}

/// Roughly the memory and work that decoding `bytes` takes: each `{}` can become a descriptor.
pub fn cost(bytes: &[u8]) -> u64 {
    let of_byte = |byte: &u8| match byte {
        b'{' => 256,
        b',' | b'[' => 32,
        _ => 1,
    };
    bytes.iter().map(of_byte).sum()
}

/// Like [`decode`], but ignores what follows the first value, as Go's stream decoder does.
pub fn decode_first<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let text = String::from_utf8_lossy(bytes);
    let first = serde_json::Deserializer::from_str(&text).into_iter().next();
    typed(first.ok_or("it is empty")?.map_err(|error| error.to_string())?)
}

fn typed<T: DeserializeOwned>(value: Value) -> Result<T, String> {
    serde_json::from_value(relax(value)).map_err(|error| text::without_values(&error.to_string()))
}

fn relax(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.to_lowercase(), relax(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(relax).collect(),
        other => other,
    }
}
