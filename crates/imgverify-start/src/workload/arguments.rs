//! The arguments of a workload as sources of words, and how a finding names a word.

use std::collections::HashSet;

use imgverify_engine::fs::path;

use super::{
    Workload,
    environment::Environment,
    provenance::{Place, Provenance, Trust},
    text::{self, Text, Traced},
};
use crate::{
    budget::Meter,
    container::{Container, files::COPIED},
    failure::Step,
};

/// A shorter value is in an argument by chance.
const SHORTEST_COPY: usize = 4;

/// As much of a container's first argument as a report may show.
pub fn visible_command(command: &str) -> &str {
    Provenance::default().visible(command).unwrap_or_default()
}

/// `workload` as the check takes it, with its arguments numbered and its variables frozen.
pub(crate) fn trace(workload: &Workload, meter: &Meter<'_>) -> Workload {
    let mut traced = Workload { environment: workload.environment.frozen(), ..workload.clone() };
    let of_probes = traced.probes.iter_mut().map(|probe| &mut probe.arguments);
    for arguments in of_probes.chain([&mut traced.arguments]) {
        *arguments = numbered(arguments, &workload.environment, meter);
    }
    traced
}

/// Gives each argument its number. A container's record has kubelet's `$(NAME)` expanded already,
/// so an argument that repeats a value of `environment` is taken to come from there.
fn numbered(arguments: &[Text], environment: &Environment, meter: &Meter<'_>) -> Vec<Text> {
    let values: HashSet<&str> =
        environment.values().filter(|value| value.len() >= SHORTEST_COPY).collect();
    // Only these can put a command into a script.
    let splits = |value: &&str| value.contains([' ', '\t', '\n', ';', '&', '|', '`', '(']);
    let splitting: Vec<&str> = values.iter().copied().filter(splits).collect();
    let searched = splitting.len() * text::weight(arguments);
    if !meter
        .spend_bytes(searched + splitting.iter().map(|value| value.len() / COPIED).sum::<usize>())
    {
        return Vec::new();
    }
    let mut numbered = Vec::new();
    for (index, argument) in arguments.iter().enumerate() {
        let (text, place) = (argument.prefix(), Place::Argument(index + 1));
        let copied_at = splitting
            .iter()
            .filter(|value| value.len() <= text.len())
            .filter_map(|value| text.find(value))
            .min();
        let own = argument.provenance();
        numbered.push(if own.trust == Trust::Secret && argument.clear() == 0 {
            argument.clone()
        } else if own.trust == Trust::Secret || copied_at.is_some() {
            let clear = argument.clear().min(copied_at.unwrap_or(usize::MAX));
            argument.with(Provenance::new(place, Trust::Secret), clear)
        } else {
            let trust = match (index, values.contains(text)) {
                (0, false) => Trust::Program,
                (0, true) => Trust::Command,
                (_, false) => Trust::Operand,
                (_, true) => Trust::Fragment,
            };
            argument.with(Provenance::new(place, trust), 0)
        });
    }
    numbered
}

/// How a finding names a command or a script.
pub(crate) struct Shown {
    /// The word or its start, or a stand-in such as `$NAME`.
    pub(crate) name: String,
    /// Where it is, if it is not shown.
    place: Option<String>,
}

impl Shown {
    pub(crate) fn whole(word: &str) -> Self {
        Self { name: word.into(), place: None }
    }

    /// What follows "the command" in a sentence.
    pub(crate) fn quoted(&self) -> String {
        self.place.clone().unwrap_or_else(|| format!("{:?}", self.name))
    }

    /// The same, with no quotes.
    pub(crate) fn bare(&self) -> &str {
        self.place.as_ref().unwrap_or(&self.name)
    }
}

impl Container<'_> {
    /// How to name `word`, for as long as it is not known to name a file.
    pub(crate) fn shown(&self, word: &Traced) -> Shown {
        let (name, place) = match (word.provenance().visible(word), &word.provenance().place) {
            (Some(start), _) if start.len() == word.len() => return Shown::whole(word),
            (Some(start), _) => return Shown::whole(&format!("{start} ...")),
            (None, Place::Variable(name)) => (format!("${name}"), format!("from ${name}")),
            (None, Place::Argument(number)) => {
                (format!("<argument {number}>"), format!("in argument {number}"))
            }
            (None, Place::Script | Place::Status | Place::Nowhere) => {
                ("<not shown>".into(), self.current_line())
            }
        };
        Shown { name, place: Some(place) }
    }

    fn current_line(&self) -> String {
        for step in self.call_chain.iter().rev() {
            match step {
                Step::Line(script, line) => {
                    return format!("at line {line} of {}", path::show(script));
                }
                Step::Interpreter(_) => break,
                _ => {}
            }
        }
        "in the #! line".into()
    }
}
