//! A container's variables, and kubelet's expansion of `$(NAME)`.

use std::{collections::HashMap, mem};

use imgverify_start::{Environment, Meter, Text};
use serde_json::Value;

use super::{
    objects::{self, Objects},
    value::{items, scalar},
};

/// The kernel takes no longer argument or variable.
const LONGEST: usize = 128 << 10;

/// The variables that a pod spec defines. They may be secrets, so there is no `Debug`.
#[derive(Default)]
pub struct Variables {
    values: HashMap<String, Text>,
    /// Whether `envFrom` names an object that is not in the input.
    has_unknown_source: bool,
}

impl Variables {
    /// Reads `envFrom` and `env` of the container `spec`. No value is taken from a Secret.
    /// It stops once `meter` is spent.
    pub fn of(
        spec: &Value,
        objects: &Objects<'_>,
        namespace: Option<&str>,
        meter: &Meter<'_>,
    ) -> Self {
        let find =
            |kind, reference: &Value| objects.get(kind, namespace, reference["name"].as_str()?);
        let mut variables = Self::default();
        for source in items(&spec["envFrom"]) {
            let prefix = scalar(&source["prefix"]).unwrap_or_default();
            let (config_map, secret) =
                (find("ConfigMap", &source["configMapRef"]), find("Secret", &source["secretRef"]));
            let keys = config_map.or(secret).map(objects::keys).unwrap_or_default();
            let changed = if keys.is_empty() { variables.values.len() } else { keys.len() };
            if !meter.spend_bytes(changed * (64 + prefix.len())) {
                return variables;
            }
            if keys.is_empty() {
                variables.has_unknown_source = true;
                variables.values.values_mut().for_each(|value| *value = Text::unknown());
            }
            for key in keys {
                let value = config_map.and_then(|object| scalar(&object["data"][key]));
                let value = value.map_or(Text::unknown(), Text::from);
                if !variables.set(format!("{prefix}{key}"), value, meter) {
                    return variables;
                }
            }
        }
        for variable in items(&spec["env"]) {
            let value = if variable["valueFrom"].is_null() {
                variables.expand(&scalar(&variable["value"]).unwrap_or_default(), meter)
            } else {
                let reference = &variable["valueFrom"]["configMapKeyRef"];
                let value = find("ConfigMap", reference)
                    .and_then(|object| scalar(&object["data"][reference["key"].as_str()?]));
                value.map_or(Text::Any, Text::from)
            };
            if !variables.set(scalar(&variable["name"]).unwrap_or_default(), value, meter) {
                break;
            }
        }
        variables
    }

    /// Says whether that was within the budget.
    fn set(&mut self, name: String, value: Text, meter: &Meter<'_>) -> bool {
        let bytes = 64 + name.len() + value.known().map_or(0, str::len) / 4;
        let value = value.of_variable(&name);
        self.values.insert(name, value);
        meter.spend_bytes(bytes)
    }

    /// Puts them over the image's variables.
    pub fn apply(&self, environment: &mut Environment) {
        if self.has_unknown_source {
            environment.allow_any();
        }
        for (name, value) in &self.values {
            environment.export(name, value.clone());
        }
    }

    /// Replaces each `$(NAME)` that is defined, and each `$$`. The image's own variables do not count.
    pub fn expand(&self, text: &str, meter: &Meter<'_>) -> Text {
        if !meter.spend_bytes(32 + text.len() / 4) {
            return Text::unknown();
        }
        let (mut parts, mut length) = (Vec::new(), 0);
        let (mut written, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once('$') {
            written.push_str(before);
            rest = after;
            let Some((name, after)) = rest.strip_prefix('(').and_then(|rest| rest.split_once(')'))
            else {
                written.push('$');
                // With no `)` left, nothing more is a reference.
                if rest.starts_with('(') {
                    written.push_str(&mem::take(&mut rest).replace("$$", "$"));
                }
                rest = rest.strip_prefix('$').unwrap_or(rest);
                continue;
            };
            rest = after;
            // A Service or an unknown source may define a name. Others are a shell's own `$(command)`.
            let looks_like_variable =
                name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
            let value = self.values.get(name);
            if value.is_none() && !looks_like_variable {
                written.push_str(&format!("$({name})"));
                continue;
            }
            let size = value.and_then(Text::known).map(str::len);
            length += written.len() + size.unwrap_or(LONGEST);
            parts.push(Text::from(mem::take(&mut written)));
            match value {
                Some(value) if length < LONGEST && meter.spend_bytes(64 + size.unwrap_or(0)) => {
                    parts.push(value.clone())
                }
                _ => {
                    parts.push(Text::unknown());
                    return imgverify_start::concatenate(&parts, "");
                }
            }
        }
        parts.push((written + rest).into());
        imgverify_start::concatenate(&parts, "")
    }
}
