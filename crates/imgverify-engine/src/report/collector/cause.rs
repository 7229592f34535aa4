//! What makes two findings one, and how they are joined.

use std::cmp::Ordering;

use crate::{
    Digest,
    report::{Code, Finding, ImagePath, Origin},
};

/// Findings with the same cause are one finding.
///
/// The fix is a part of it because a finding has room for one: joining two would hide a step.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cause<'a> {
    code: Code,
    layer: Option<Digest>,
    path: Option<&'a ImagePath>,
    message: &'a str,
    origin: Option<Origin>,
    cause: Option<&'a str>,
    fix: Option<&'a str>,
}

impl<'a> Cause<'a> {
    pub fn of(finding: &'a Finding) -> Self {
        Self {
            code: finding.code,
            layer: finding.layer,
            path: finding.path.as_ref(),
            message: &finding.message,
            origin: finding.origin,
            cause: finding.cause.as_deref(),
            fix: finding.fix.as_deref(),
        }
    }
}

/// A finding that is compared by its cause alone.
#[derive(Debug)]
pub struct ByCause(pub Box<Finding>);

impl Ord for ByCause {
    fn cmp(&self, other: &Self) -> Ordering {
        Cause::of(&self.0).cmp(&Cause::of(&other.0))
    }
}

impl PartialOrd for ByCause {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for ByCause {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for ByCause {}

/// Adds what `new` affects to `old`, which has the same cause.
pub fn join(old: &mut Finding, new: Finding) {
    old.severity = old.severity.max(new.severity);
    extend_set(&mut old.images, new.images);
    extend_set(&mut old.containers, new.containers);
    if old.symptom.is_none() && new.symptom.is_some() {
        old.symptom = new.symptom;
        old.way = new.way;
    }
    if let Some(more) = new.omitted {
        *old.omitted.get_or_insert(0) += more;
    }
}

/// Appends `new`, and removes repeats before `set` would have to grow. That keeps its size near
/// the number of distinct items, without a sort for each call.
pub fn extend_set<T: Ord>(set: &mut Vec<T>, new: Vec<T>) {
    if *set == new {
        return;
    }
    if set.len() + new.len() > set.capacity() {
        sort_unique(set);
        set.reserve(set.len() + new.len());
    }
    set.extend(new);
}

pub fn sort_unique<T: Ord>(items: &mut Vec<T>) {
    items.sort();
    items.dedup();
}
