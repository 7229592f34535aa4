//! One file of containerd's config, decoded as strictly as each release decodes it.

use std::path::Path;

use imgverify_engine::fs::host::{self, Unread};
use toml::{Table, Value};

use super::release::Release;

/// The daemon's own keys that are read here, each with its type.
const TYPES: [(&str, &str); 8] = [
    ("version", "integer"),
    ("root", "string"),
    ("state", "string"),
    ("imports", "array"),
    ("disabled_plugins", "array"),
    ("grpc", "table"),
    ("plugins", "table"),
    ("proxy_plugins", "table"),
];

/// What could be made of the file at `path`, and why the daemon would refuse it.
pub(super) fn read(path: &Path, release: Release) -> (Option<Table>, Option<Unread>) {
    let unread = |why: String| Unread { path: path.into(), why };
    let bytes = match host::read_bytes(path) {
        Ok(bytes) => bytes,
        Err(error) => return (None, Some(unread(error.to_string()))),
    };
    let text = String::from_utf8_lossy(&bytes);
    let mut file: Table = match text.trim_start_matches('\u{feff}').parse() {
        Ok(file) => file,
        Err(error) => return (None, Some(unread(syntax_error(&bytes, &text, &error)))),
    };
    let version = file.get("version").and_then(Value::as_integer).unwrap_or(1);
    // With no daemon to ask, a config version above 2 shows the release.
    let is_2 = release >= Release(2, 0, 0) || (release == Release::ASSUMED && version > 2);
    if is_2 {
        // Its decoder takes the daemon's own keys in any case.
        file = file.into_iter().map(|(key, value)| (key.to_lowercase(), value)).collect();
    }
    let why = if is_2 && text.starts_with('\u{feff}') {
        Some("it starts with a byte-order mark, which containerd 2 refuses".into())
    } else if is_2 && str::from_utf8(&bytes).is_err() {
        Some("it is not UTF-8, which containerd 2 requires".into())
    } else {
        wrong_type(&file).or_else(|| wrong_for_version(&file, version, release))
    };
    (Some(file), why.map(unread))
}

/// The parser's own text shows the line, which may hold a password.
fn syntax_error(bytes: &[u8], text: &str, error: &toml::de::Error) -> String {
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return "it is UTF-16, and containerd reads only UTF-8".into();
    }
    let at = error.span().map_or(0, |span| span.start);
    let line = 1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count();
    if text.lines().nth(line - 1).is_some_and(|line| line.contains('\u{a0}')) {
        return format!("line {line} has a no-break space");
    }
    format!("line {line} is not valid TOML: {}", error.message())
}

fn wrong_type(file: &Table) -> Option<String> {
    for (key, expected) in TYPES {
        let Some(value) = file.get(key) else { continue };
        if value.type_str() != expected {
            return Some(format!("{key} must be of type {expected}, not {}", value.type_str()));
        }
        if value.as_array().is_some_and(|items| !items.iter().all(Value::is_str)) {
            return Some(format!("{key} must hold only strings"));
        }
    }
    let address = file.get("grpc")?.get("address")?;
    (!address.is_str()).then(|| "grpc.address must be of type string".into())
}

fn wrong_for_version(file: &Table, version: i64, release: Release) -> Option<String> {
    if release.newest_config_version().is_some_and(|newest| version > newest) {
        return Some(format!("its version is {version}, which this containerd does not know"));
    }
    if version < 2 {
        return None;
    }
    let disabled = file.get("disabled_plugins").and_then(Value::as_array);
    let mut names: Vec<_> = disabled.into_iter().flatten().filter_map(Value::as_str).collect();
    if release < Release::ASSUMED {
        let sections = file.get("plugins").and_then(Value::as_table);
        names.extend(sections.into_iter().flat_map(Table::keys).map(String::as_str));
    }
    let short = names.into_iter().find(|name| name.split('.').count() < 4)?;
    Some(format!("version {version} needs the full name of the plugin {short:?}"))
}
