//! The objects of the input that pods mount and take variables from.

use std::collections::HashMap;

use serde_json::Value;

/// The kinds that [`Objects`] holds.
pub const KINDS: [&str; 3] = ["ConfigMap", "Secret", "ServiceAccount"];

/// The fields in which a ConfigMap or a Secret has its keys.
pub const DATA_FIELDS: [&str; 3] = ["data", "binaryData", "stringData"];

/// Objects by kind, namespace and name. They hold secrets, so there is no `Debug`.
#[derive(Default)]
pub struct Objects<'a>(HashMap<(&'a str, Option<&'a str>, &'a str), &'a Value>);

impl<'a> Objects<'a> {
    /// Of two objects with one name the later counts, as with `kubectl apply`.
    pub fn new(objects: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut index = HashMap::new();
        for object in objects {
            let metadata = &object["metadata"];
            if let (Some(kind), Some(name)) = (object["kind"].as_str(), metadata["name"].as_str()) {
                index.insert((kind, metadata["namespace"].as_str(), name), object);
            }
        }
        Self(index)
    }

    /// The whole object that a pod in `namespace` means by `name`, if the input has it.
    /// An object with no namespace goes wherever the rest of its chart goes.
    pub fn get(&self, kind: &str, namespace: Option<&str>, name: &str) -> Option<&'a Value> {
        let exact = self.0.get(&(kind, namespace, name));
        exact.or_else(|| self.0.get(&(kind, None, name))).copied()
    }
}

/// The keys of a ConfigMap or a Secret.
pub fn keys(object: &Value) -> Vec<&str> {
    let maps = DATA_FIELDS.into_iter().filter_map(|field| object[field].as_object());
    maps.flat_map(|map| map.keys().map(String::as_str)).collect()
}
