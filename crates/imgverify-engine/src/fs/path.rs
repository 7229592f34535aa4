//! Paths inside an image, as bytes.
//!
//! A *rooted* path is clean and starts with a slash, except that the root itself is empty, so
//! that joining a name is always `parent + "/" + name`.

use bstr::ByteSlice;

/// The names in `path`, without empty ones and `.`.
pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty() && *name != b".")
}

/// Cleans `path` lexically into a rooted path. `..` stops at the root.
pub fn rooted(path: &[u8]) -> Vec<u8> {
    let mut clean = Vec::with_capacity(path.len() + 1);
    for name in names(path) {
        if name == b".." {
            pop(&mut clean);
        } else {
            push(&mut clean, name);
        }
    }
    clean
}

/// Go's `path.Clean`: unlike [`rooted`], a relative path stays relative.
pub fn clean(path: &[u8]) -> Vec<u8> {
    if path.starts_with(b"/") {
        return absolute(&rooted(path)).to_vec();
    }
    let mut kept: Vec<&[u8]> = Vec::new();
    for name in names(path) {
        if name == b".." && kept.last().is_some_and(|last| *last != b"..") {
            kept.pop();
        } else {
            kept.push(name);
        }
    }
    if kept.is_empty() { b".".to_vec() } else { kept.join(&b'/') }
}

/// Appends one name.
pub fn push(path: &mut Vec<u8>, name: &[u8]) {
    path.push(b'/');
    path.extend_from_slice(name);
}

/// Removes the last name, if there is one.
pub fn pop(path: &mut Vec<u8>) {
    path.truncate(split(path).0.len());
}

/// `parent` and `name` with a slash between.
pub fn join(parent: &[u8], name: &[u8]) -> Vec<u8> {
    [parent, name].join(&b'/')
}

/// The parent and the last name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.rsplit_once_str("/").unwrap_or((b"", path))
}

/// Whether the rooted `path` is `ancestor` or lies below it.
pub fn within(path: &[u8], ancestor: &[u8]) -> bool {
    path.strip_prefix(ancestor).is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

/// A rooted path as the container would write it.
pub fn absolute(path: &[u8]) -> &[u8] {
    if path.is_empty() { b"/" } else { path }
}

/// A rooted path for a message.
pub fn show(path: &[u8]) -> String {
    absolute(path).to_str_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cleaning_is_lexical() {
        for (path, as_rooted, as_go) in [
            ("", "", "."),
            ("./", "", "."),
            ("/", "", "/"),
            ("a//b/./c/", "/a/b/c", "a/b/c"),
            ("a/link/../b", "/a/b", "a/b"),
            ("../../x", "/x", "../../x"),
            ("/../x", "/x", "/x"),
        ] {
            assert_eq!(rooted(path.as_bytes()), as_rooted.as_bytes(), "{path}");
            assert_eq!(clean(path.as_bytes()), as_go.as_bytes(), "{path}");
        }
    }

    #[test]
    fn a_longer_name_is_not_a_child() {
        assert!(within(b"/a/b", b"/a") && within(b"/a", b"/a") && within(b"/a", b""));
        assert!(!within(b"/ab", b"/a"));
    }
}
