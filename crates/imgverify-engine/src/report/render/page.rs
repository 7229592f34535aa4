//! Lines of a text report, with the names of the images that they speak of.

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Write,
    rc::Rc,
    sync::Arc,
};

use super::style::{DIM, PLAIN, paint};
use crate::Digest;
use crate::report::{Container, Image, Report, text};

/// How many paths or images a list names before it counts the rest.
const LISTED: usize = 5;
/// Fewer, because their names are long.
const LISTED_CONTAINERS: usize = 3;

pub struct Page<'a> {
    pub out: String,
    images: Rc<HashMap<Digest, &'a Image>>,
    /// The length at which lists are cut.
    pub most: usize,
}

impl<'a> Page<'a> {
    pub fn new(report: &'a Report, verbose: bool) -> Self {
        Self {
            out: String::new(),
            images: Rc::new(report.images().iter().map(|image| (image.id, image)).collect()),
            most: if verbose { usize::MAX } else { LISTED },
        }
    }

    /// An empty page of the same report.
    pub fn blank(&self) -> Self {
        Self { out: String::new(), images: self.images.clone(), most: self.most }
    }

    pub fn is_verbose(&self) -> bool {
        self.most == usize::MAX
    }

    /// The text, without colour.
    #[cfg(any(feature = "junit", feature = "sarif"))]
    pub fn into_plain_text(self) -> String {
        super::style::finish(self.out, false)
    }

    pub fn line_count(&self) -> usize {
        self.out.matches('\n').count()
    }

    /// Adds a line that has been through [`paint`], or holds only our own words.
    pub fn line(&mut self, line: impl AsRef<str>) {
        let _ = writeln!(self.out, "{}", line.as_ref());
    }

    /// Adds an indented line, unless `value` is absent or empty.
    pub fn field(&mut self, name: &str, value: Option<impl ToString>) {
        let value = value.map(|value| value.to_string()).unwrap_or_default();
        if !value.is_empty() {
            self.line(format!("  {} {}", paint(DIM, format!("{name:8}")), paint(PLAIN, value)));
        }
    }

    /// The images and containers that something affects. With `users`, each image's user is shown.
    pub fn affected(&self, ids: &[Digest], containers: &[Arc<Container>], users: bool) -> String {
        let images = ids.iter().map(|id| self.image_label(*id, users));
        let most_containers = if self.is_verbose() { usize::MAX } else { LISTED_CONTAINERS };
        let mut lists = vec![
            sorted_list(images, self.most),
            sorted_list(containers.iter().map(ToString::to_string), most_containers),
        ];
        lists.retain(|list| !list.is_empty());
        lists.join(", ")
    }

    fn image_label(&self, id: Digest, with_user: bool) -> String {
        let Some(image) = self.images.get(&id) else { return id.short() };
        match &image.user {
            Some(user) if with_user => format!("{} (user {user})", image.label()),
            _ => image.label(),
        }
    }
}

fn sorted_list(items: impl Iterator<Item = String>, most: usize) -> String {
    text::some_of(items.collect::<BTreeSet<_>>(), most)
}
