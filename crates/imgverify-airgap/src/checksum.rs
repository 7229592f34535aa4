//! Compares a file with a list of checksums.

use std::path::PathBuf;

use imgverify_engine::{Digest, oci::list::Checksums};

use crate::input::Input;

/// Why a list does not vouch for a file.
pub enum Problem {
    Folder,
    /// The list has only these other names.
    Unlisted {
        list: PathBuf,
        names: Vec<String>,
    },
    Differs {
        list: PathBuf,
        found: Digest,
        /// Absent for a stream, which has no name.
        expected: Option<Digest>,
        /// Another name that is listed with the file's checksum.
        twin: Option<String>,
    },
}

/// The problem, unless `list` vouches for `input`, whose checksum is `found`.
/// A line with no name must be meant for a file that is the `only` one.
pub fn check(
    list: &Checksums,
    input: &Input,
    found: Option<Digest>,
    only: bool,
) -> Option<Problem> {
    let Some(found) = found else { return Some(Problem::Folder) };
    let by_name = listed_for(list, input);
    if by_name.contains(&found) {
        return None;
    }
    let twin = list.entries().find(|(_, digest)| *digest == found).map(|(name, _)| name);
    let bare = list.entries().find(|(name, _)| name.is_empty());
    let expected = match (by_name.first().copied(), twin, bare) {
        (Some(expected), ..) => Some(expected),
        // It was renamed on the way, is read from a pipe, or has a bare hash.
        (None, Some(_), _) => return None,
        (None, None, Some((_, expected))) if only => Some(expected),
        _ if input.is_stream() => None,
        _ => {
            let names = list.entries().map(|(name, _)| name.into()).collect();
            return Some(Problem::Unlisted { list: list.path().into(), names });
        }
    };
    let twin = twin.filter(|name| !name.is_empty()).map(String::from);
    Some(Problem::Differs { list: list.path().into(), found, expected, twin })
}

/// The checksums on the lines that have the file's name. Among those, the lines with the most
/// folders in common count, as for `amd64/` and `arm64/`.
fn listed_for(list: &Checksums, input: &Input) -> Vec<Digest> {
    let Some(path) = input.path() else { return Vec::new() };
    let path = std::path::absolute(path).unwrap_or_default();
    let likeness = |listed: &str| {
        let pairs = path.iter().rev().zip(listed.rsplit('/'));
        pairs.take_while(|(own, listed)| own == listed).count()
    };
    let best = list.entries().map(|(listed, _)| likeness(listed)).max().unwrap_or(0).max(1);
    let lines = list.entries().filter(|(listed, _)| likeness(listed) == best);
    lines.map(|(_, digest)| digest).collect()
}
