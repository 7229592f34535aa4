//! Reads fields of a Kubernetes object as kubectl would.

use serde_json::Value;

pub const CONTAINER_LISTS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

/// Every container of a pod spec.
pub fn containers_of(pod: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS.iter().flat_map(|list| items(&pod[*list]))
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A scalar as it was most likely written: YAML turns an unquoted `true` or `80` into other types.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

pub fn scalars(value: &Value) -> Vec<String> {
    items(value).iter().filter_map(scalar).collect()
}

pub fn id(value: &Value) -> Option<u32> {
    // Some tools write every number with a point.
    scalar(value)?.trim_end_matches(".0").parse().ok()
}

pub fn flag(value: &Value) -> Option<bool> {
    scalar(value)?.parse().ok()
}
