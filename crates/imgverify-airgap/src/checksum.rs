//! Compares a file with a list of checksums.

use imgverify_engine::{
    Code, Digest,
    oci::list::Checksums,
    report::{Draft, text},
};

use crate::input::Input;

/// The finding, unless `list` vouches for `input`, whose checksum is `found`.
/// A line with no name must be meant for a file that is the `only` one.
pub fn finding(
    list: &Checksums,
    input: &Input,
    found: Option<Digest>,
    only: bool,
) -> Option<Draft> {
    let (name, list_name) = (input.name(), list.path().display());
    let unverified = |why: String| {
        Draft::new(Code::Unverified, format!("the checksum of {name} was not checked: {why}"))
    };
    let Some(found) = found else { return Some(unverified("it is a folder".into())) };
    let mismatch = Draft::new(Code::ChecksumMismatch, format!("{name} does not match {list_name}"))
        .found(found)
        .fix("fetch the archive and the list again, from the same release");
    let twin = list.entries().find(|(_, digest)| *digest == found).map(|(name, _)| name);

    let by_name = listed_for(list, input);
    if by_name.contains(&found) {
        return None;
    }
    if let Some(expected) = by_name.first() {
        let mismatch = mismatch.expected(expected);
        return Some(match twin {
            Some(twin) if !twin.is_empty() => {
                mismatch.cause(format!("it has the checksum of {twin}"))
            }
            _ => mismatch,
        });
    }
    // It was renamed on the way, is read from a pipe, or has a bare hash.
    if twin.is_some() {
        return None;
    }
    let bare = list.entries().find(|(name, _)| name.is_empty());
    if only && let Some((_, expected)) = bare {
        return Some(mismatch.expected(expected));
    }
    if input.is_stream() {
        return Some(mismatch.cause("no line of the list has its checksum"));
    }
    let names = list.entries().map(|(name, _)| if name.is_empty() { "a bare hash" } else { name });
    let draft = unverified(format!("{list_name} has neither its name nor its checksum"))
        .found(text::some_of(names, 6));
    Some(draft.fix("give the list of the same release and architecture"))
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
