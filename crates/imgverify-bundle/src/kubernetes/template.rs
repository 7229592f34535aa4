//! Placeholders: those of a template that was not rendered, and kubelet's `$(VARIABLE)`.

use std::collections::HashMap;

/// No image reference is longer, so nothing longer is expanded.
const LONGEST_REFERENCE: usize = 512;

/// Whether an image name still has a placeholder of Helm, Jinja, envsubst or the like.
pub fn has_placeholder(text: &str) -> bool {
    text.contains("{{") || text.contains('$')
}

/// Replaces each `$(NAME)` that `variables` has, as kubelet does in arguments and variables.
pub fn expand(text: &str, variables: &HashMap<String, String>) -> String {
    let mut expanded = String::new();
    let mut rest = text;
    while expanded.len() < LONGEST_REFERENCE
        && let Some((before, after)) = rest.split_once("$(")
        && let Some((name, after)) = after.split_once(')')
        && let Some(value) = variables.get(name).filter(|value| value.len() < LONGEST_REFERENCE)
    {
        expanded.push_str(before);
        expanded.push_str(value);
        rest = after;
    }
    expanded + rest
}

/// The first line with a template's action, in a text that stops being YAML at `error_line`.
///
/// Rendered YAML has `{{ }}` inside strings, as in an alert's text. So an action counts only where
/// it starts a line or a value, or where the parser failed.
pub fn first_action(text: &str, error_line: u64) -> Option<u64> {
    for (number, line) in (1..=error_line).zip(text.lines()) {
        let line = line.trim_start();
        let starts_line = line.starts_with("{{") || line.starts_with("{%");
        let is_closed = line.contains("{{") && line.contains("}}");
        let starts_value = line.contains(": {{") || line.starts_with("- {{");
        if starts_line || (is_closed && (starts_value || number == error_line)) {
            return Some(number);
        }
    }
    None
}
