//! The kubelet's patterns, which say which images a credential is for.

use crate::repository;

/// Such as `*.dkr.ecr.*.amazonaws.com`, `https://index.docker.io/v1/` or `host:5000/team`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    host: String,
    path: String,
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        let text = text.trim();
        let text = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (host, path) = text.split_once('/').unwrap_or((text, ""));
        // docker login used to add the API's root.
        let path = match path.split_once('/').unwrap_or((path, "")) {
            ("v1" | "v2", rest) => rest,
            _ => path,
        };
        Self { host: normalise(host), path: path.trim_end_matches('/').into() }
    }

    /// Whether it covers the repository `path` on `host`.
    pub fn matches(&self, host: &str, path: &str) -> bool {
        let host = normalise(host);
        let (name, port) = repository::split_port(&host);
        let (own_name, own_port) = repository::split_port(&self.host);
        let labels: Vec<_> = name.split('.').collect();
        let globs: Vec<_> = own_name.split('.').collect();
        let same_host = labels.len() == globs.len()
            && globs.iter().zip(labels).all(|(glob, label)| glob_matches(glob, label));
        same_host && port == own_port && path.starts_with(&self.path)
    }

    /// Greater for a pattern that covers less.
    pub fn specificity(&self) -> (usize, bool) {
        (self.path.len(), !self.host.contains('*'))
    }
}

fn normalise(host: &str) -> String {
    let host = host.to_ascii_lowercase();
    repository::canonical(host.strip_suffix(":443").unwrap_or(&host)).into()
}

/// Whether `text` matches `glob`, in which `*` stands for any run of characters.
fn glob_matches(glob: &str, text: &str) -> bool {
    let Some((first, rest)) = glob.split_once('*') else { return glob == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(mut text) = text.strip_prefix(first).and_then(|text| text.strip_suffix(last)) else {
        return false;
    };
    for part in middle.split('*') {
        match text.split_once(part) {
            Some((_, after)) => text = after,
            None => return false,
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_the_kubelet() {
        for (pattern, host, path, expected) in [
            ("a.test", "a.test", "app", true),
            ("https://A.test/v2/", "a.test", "app", true),
            ("a.test:443", "a.test", "app", true),
            ("https://index.docker.io/v1/", "registry-1.docker.io", "library/app", true),
            ("*.dkr.*.test", "12.dkr.eu.test", "app", true),
            ("app*-*x.test", "app1-x.test", "app", true),
            ("a.test/team", "a.test", "team/app", true),
            ("[::1]:5000", "[::1]:5000", "app", true),
            ("a.test/team", "a.test", "other/app", false),
            ("a.test", "a.test:5000", "app", false),
            ("a.test:5000", "a.test", "app", false),
            ("a.test", "a.test.evil.test", "app", false),
            ("a.test", "aa.test", "app", false),
            ("*.test", "a.b.test", "app", false),
            ("*.a.test", "a.test", "app", false),
            ("ab*ba.test", "aba.test", "app", false),
            ("*", "a.test", "app", false),
        ] {
            assert_eq!(Pattern::new(pattern).matches(host, path), expected, "{pattern} {host}");
        }
    }
}
