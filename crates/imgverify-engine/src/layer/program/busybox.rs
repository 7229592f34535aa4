//! The applets that a busybox program holds.

use std::sync::Arc;

use bstr::ByteSlice;

/// A shorter run of sorted names is taken to be some other table.
const FEWEST: usize = 20;

/// The names of the applets, each ended by a NUL, as busybox stores them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Applets(Arc<[u8]>);

impl Applets {
    /// Finds the table in the program's bytes. It is sorted, and so starts with `[`.
    pub(crate) fn find(program: &[u8]) -> Option<Self> {
        let runs = program.find_iter(b"[\0").map(|start| sorted_run(&program[start..]));
        let longest = runs.max_by_key(|run| run.len())?;
        (longest.split_str("\0").count() > FEWEST).then(|| Self(longest.into()))
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        self.0.split_str("\0").any(|applet| applet == name)
    }

    pub(crate) fn weight(&self) -> usize {
        self.0.len()
    }
}

fn sorted_run(bytes: &[u8]) -> &[u8] {
    let bytes = &bytes[..bytes.len().min(8192)];
    let (mut length, mut previous) = (0, &b""[..]);
    while let Some(end) = bytes[length..].iter().take(32).position(|byte| *byte == 0) {
        let name = &bytes[length..length + end];
        if name <= previous || !name.iter().all(u8::is_ascii_graphic) {
            break;
        }
        length += end + 1;
        previous = name;
    }
    &bytes[..length]
}
