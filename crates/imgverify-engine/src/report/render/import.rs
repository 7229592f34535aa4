//! What an import would do to a node, as text.

use super::{
    page::Page,
    style::{self, BOLD, PLAIN, paint},
};
use crate::report::{Change, Import, ImportSpace, text};

/// A table of more names than this leaves out those that stay the same, and then the last.
const ROWS: usize = 40;

pub fn write(page: &mut Page<'_>, import: &Import) {
    let mut shown: Vec<_> = import.images.iter().collect();
    if shown.len() > ROWS && !page.is_verbose() {
        shown.retain(|image| image.change != Change::Same);
        shown.truncate(ROWS);
    }
    let mut rows = Vec::new();
    for image in &shown {
        rows.push((PLAIN, [image.change.to_string(), image.name.clone(), text::size(image.bytes)]));
    }
    if !rows.is_empty() {
        page.out += &style::table(["CHANGE", "IMAGE", "ADDS"], rows);
    }
    let hidden = import.images.len() - shown.len();
    if hidden > 0 {
        page.line(format!("and {} more; --verbose lists them", text::grouped(hidden as u64)));
    }
    page.line("");

    let Import { node, namespace, snapshotter, .. } = import;
    page.line(paint(BOLD, format!("On {node}, in namespace {namespace}, with {snapshotter}:")));
    for space in &import.filesystems {
        page.field("needs", Some(needs(space)));
    }
    let unused = import.unused.iter().map(|image| &image.name);
    page.field("unused", Some(text::some_of(unused, page.most)));
    page.line("");
}

fn needs(space: &ImportSpace) -> String {
    let needed = text::size(space.bytes_needed);
    let mut line = needed.clone();
    if space.bytes_of_archives > 0 {
        line += &format!(" ({} for the archive's copy)", text::size(space.bytes_of_archives));
    }
    line += &format!(" and {} in {}", text::count(space.inodes_needed, "inode"), space.location);
    let peak = text::size(space.bytes_at_peak);
    if peak != needed {
        line += &format!(", and {peak} while it runs");
    }
    if let Some(free) = space.bytes_free {
        line += &format!("; {} is free", text::size(free));
    }
    line
}
