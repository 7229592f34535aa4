//! registries.yaml as Go's yaml.v2 decodes it for k3s.
//!
//! An empty value is the default. Of a repeated host, list or value the last counts, while a
//! repeated section such as `mirrors` adds to the first.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, Visitor},
};
use serde_json::{Map, Value};

/// The file with no empty value and no repeated key. It holds passwords, so there is no `Debug`.
pub struct Normalised(pub Map<String, Value>);

impl<'de> Deserialize<'de> for Normalised {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut fields = Map::new();
        Section { kind: Kind::Top, fields: &mut fields }.deserialize(deserializer)?;
        Ok(Self(fields))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Top,
    /// `mirrors` or `configs`.
    Hosts,
    Host,
    /// `auth` or `tls`.
    Settings,
    Rewrites,
}

/// Decodes one mapping into `fields`.
struct Section<'a> {
    kind: Kind,
    fields: &'a mut Map<String, Value>,
}

impl Section<'_> {
    fn value<'de, A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<Value, A::Error> {
        let kind = match (self.kind, key) {
            (Kind::Top, "mirrors" | "configs") => Kind::Hosts,
            (Kind::Hosts, _) => Kind::Host,
            (Kind::Host, "auth" | "tls") => Kind::Settings,
            (Kind::Host, "rewrite") => Kind::Rewrites,
            (Kind::Host, "endpoint") => {
                let list: Option<Vec<Option<String>>> = map.next_value()?;
                let given = list.into_iter().flatten().flatten();
                return Ok(given.filter(|address| !address.trim().is_empty()).collect());
            }
            (Kind::Settings, "insecure_skip_verify") => {
                return Ok(map.next_value::<Option<bool>>()?.unwrap_or_default().into());
            }
            // Asking for text keeps a password such as 0123 as it is written.
            (Kind::Settings | Kind::Rewrites, _) => {
                return Ok(map.next_value::<Option<String>>()?.unwrap_or_default().into());
            }
            // The key stays, so that a misspelt one can be named.
            (Kind::Top | Kind::Host, _) => return map.next_value().map(|IgnoredAny| true.into()),
        };
        let mut fields = match self.fields.remove(key) {
            Some(Value::Object(earlier)) if kind != Kind::Host => earlier,
            _ => Map::new(),
        };
        map.next_value_seed(Section { kind, fields: &mut fields })?;
        Ok(fields.into())
    }
}

impl<'de> DeserializeSeed<'de> for Section<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for Section<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_none<E>(self) -> Result<(), E> {
        self.fields.clear();
        Ok(())
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let value = self.value(&key, &mut map)?;
            self.fields.insert(key, value);
        }
        Ok(())
    }
}
