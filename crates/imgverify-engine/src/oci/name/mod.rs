//! Image names, normalised as CRI does before it looks one up.

mod findings;

use std::fmt;

pub use self::findings::{image_missing, unreachable};
use crate::Digest;

/// A normalised image reference: a repository with either a tag or a digest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    /// The registry and the path, such as `docker.io/library/nginx`.
    pub repository: String,
    /// The tag; `latest` if neither a tag nor a digest was given.
    pub tag: Option<String>,
    /// The digest, which displaces any tag.
    pub digest: Option<Digest>,
}

impl Reference {
    /// Parses and normalises `name`. An image id is not a reference.
    pub fn parse(name: &str) -> Option<Self> {
        if image_id(name).is_some() {
            return None;
        }
        let (name, digest) = match name.split_once('@') {
            Some((name, digest)) => (name, Some(digest.parse().ok()?)),
            None => (name, None),
        };
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (name, "latest"),
        };
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => ("docker.io", path),
            Some((first, path)) if is_registry(first) => (first, path),
            _ => ("docker.io", name),
        };
        let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
        let valid = name.len() <= 255
            && registry.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
            && path.split('/').all(is_path_component)
            && is_tag(tag);
        valid.then(|| Self {
            repository: format!("{registry}/{library}{path}"),
            tag: digest.is_none().then(|| tag.into()),
            digest,
        })
    }

    fn last_component(&self) -> &str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

fn is_registry(first: &str) -> bool {
    first == "localhost" || first.contains(['.', ':']) || first.contains(char::is_uppercase)
}

fn is_path_component(text: &str) -> bool {
    let word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let separator = |s: &str| matches!(s, "." | "_" | "__") || s.chars().all(|c| c == '-');
    text.starts_with(word) && text.ends_with(word) && text.split(word).all(separator)
}

fn is_tag(text: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 128 && text.starts_with(word) && text.chars().all(|c| word(c) || ".-".contains(c))
}

/// The image id that `name` spells, with or without `sha256:`.
pub fn image_id(name: &str) -> Option<Digest> {
    Digest::from_hex(name.strip_prefix("sha256:").unwrap_or(name))
}

/// The name under which CRI looks `name` up. An invalid name stays as it is.
pub fn normalise(name: &str) -> String {
    match image_id(name) {
        Some(id) => id.to_string(),
        None => Reference::parse(name).map_or_else(|| name.into(), |name| name.to_string()),
    }
}

/// Whether a user who types `typed` means the image stored as `name`. No tag means any tag.
pub fn selects(typed: &str, name: &str) -> bool {
    let untagged = !typed.rsplit('/').next().is_some_and(|last| last.contains([':', '@']));
    let same_repository = || {
        let both = Reference::parse(typed).zip(Reference::parse(name));
        both.is_some_and(|(typed, name)| typed.repository == name.repository)
    };
    typed == name || normalise(typed) == normalise(name) || (untagged && same_repository())
}

/// The name among `present` that was most likely meant by the absent `wanted`, and how it differs.
pub fn near_miss<'a>(wanted: &str, present: impl Iterator<Item = &'a str>) -> Option<String> {
    let wanted = Reference::parse(wanted)?;
    let likeness = |name: &'a str| {
        let other = Reference::parse(name)?;
        let (rank, how) = if other == wanted {
            (0, "a spelling that CRI cannot look up")
        } else if other.repository == wanted.repository {
            (1 + u8::from(other.tag.is_none()), "the same repository at another tag or digest")
        } else if other.last_component() == wanted.last_component() {
            (3 + u8::from(other.tag != wanted.tag), "another registry or path")
        } else {
            return None;
        };
        Some((rank, name, how))
    };
    present.filter_map(likeness).min().map(|(_, name, how)| format!("{name} ({how})"))
}

/// Whether a pod can ask for an image that is stored under `names`.
pub fn is_reachable(names: &[String]) -> bool {
    names.iter().any(|name| Reference::parse(name).is_some_and(|own| own.to_string() == *name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_normalise_as_in_cri() {
        let digest = Digest::of(b"");
        for (name, normal) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("rancher/pause:3.6", "docker.io/rancher/pause:3.6"),
            ("index.docker.io/nginx:1", "docker.io/library/nginx:1"),
            ("localhost/a", "localhost/a:latest"),
            ("host:5000/a/b", "host:5000/a/b:latest"),
            ("Foo/bar", "Foo/bar:latest"),
            ("[::1]:5000/a:1", "[::1]:5000/a:1"),
            (&format!("a:1@{digest}"), &format!("docker.io/library/a@{digest}")),
            (&digest.hex(), &digest.to_string()),
        ] {
            assert_eq!(normalise(name), normal);
        }
    }

    #[test]
    fn invalid_names_do_not_parse() {
        for name in ["", "UPPER", "a b", "a:", "a/", "a..b", "a:-x", "a@sha256:12", "https://a/b"] {
            assert_eq!(Reference::parse(name), None, "{name}");
        }
    }

    #[test]
    fn the_same_repository_is_the_nearest_miss() {
        let present = ["mirror.test/app:2", "docker.io/library/app:1", "docker.io/library/db:2"];
        let miss = near_miss("app:2", present.into_iter()).unwrap();
        assert!(miss.starts_with("docker.io/library/app:1 "), "{miss}");
        assert_eq!(near_miss("web:2", present.into_iter()), None);
    }
}
