//! Plans and repairs, as text.

use std::collections::BTreeSet;

use super::{
    Detail,
    page::Page,
    style::{BOLD, PLAIN, paint},
};
use crate::report::{
    repair::{Advice, Changes, Step},
    text::{self, count},
};

/// How many steps are listed in all, unless the report is verbose.
const LISTED: usize = 20;

pub fn planned(page: &mut Page<'_>, plan: &Changes) {
    let heading = match &plan.steps[..] {
        [] if !plan.space.is_empty() => "There is no room for any step of a repair.".into(),
        [] => "There is nothing that a repair would change.".into(),
        steps => {
            format!("Plan: {}. Nothing has been changed.", counted(steps))
        }
    };
    page.line(paint(BOLD, heading));
    for space in &plan.space {
        let mut line = format!("{} in {}", text::size(space.bytes_needed), space.location);
        if let Some(free) = space.bytes_free {
            line += &format!(", where {} is free", text::size(free));
        }
        page.field("needs", Some(line));
    }
    page.field("frees", freed(&plan.steps));
    page.line("");
    steps(page, &plan.steps);
    if !plan.steps.is_empty()
        && let Some(command) = &plan.command
    {
        page.line(format!("{} {}", paint(BOLD, "To carry it out:"), paint(PLAIN, command)));
        page.line("");
    }
    advice(page, &plan.advice);
}

pub fn done(page: &mut Page<'_>, repair: &Changes) {
    let heading = match &repair.steps[..] {
        [] => "Nothing was changed.".into(),
        steps => format!("Carried out {}, and verified again.", counted(steps)),
    };
    page.line(paint(BOLD, heading));
    page.field("freed", freed(&repair.steps));
    page.field("kept in", repair.quarantine.as_ref().map(|folder| folder.display()));
    if !repair.recreate.is_empty() {
        let containers = text::some_of(&repair.recreate, usize::MAX);
        let warning = format!("{containers}: they keep the old bytes while they run");
        page.field("recreate", Some(warning));
    }
    page.line("");
    steps(page, &repair.steps);
}

/// The error of a repair that was stopped, and the steps that it had carried out.
pub fn unfinished(error: &str, done: &Changes, detail: Detail) -> String {
    let steps = &done.steps;
    let shown = if detail == Detail::Verbose { steps.len() } else { steps.len().min(LISTED) };
    let mut lines = vec![paint(BOLD, format!("The repair was stopped: {error}"))];
    lines.extend(steps[..shown].iter().map(step_line));
    if shown < steps.len() {
        lines.push(format!("and {}", counted(&steps[shown..])));
    }
    lines.push("The node was not verified again. Another repair finishes the job.\n".into());
    lines.join("\n")
}

fn counted(steps: &[Step]) -> String {
    count(Step::count(steps), "step")
}

fn freed(steps: &[Step]) -> Option<String> {
    steps.iter().filter_map(|step| step.bytes_freed).reduce(u64::saturating_add).map(text::size)
}

fn step_line(step: &Step) -> String {
    let action = paint(BOLD, format!("{:16}", step.action));
    let location = paint(PLAIN, &step.location);
    match (step.paths, step.bytes_freed) {
        (Some(paths), _) => format!("{action} {} paths in {location}", text::grouped(paths)),
        (None, Some(bytes)) => format!("{action} {} in {location}", text::size(bytes)),
        (None, None) => format!("{action} {location}"),
    }
}

/// Steps that touch the same layer and images share one entry.
fn steps(page: &mut Page<'_>, steps: &[Step]) {
    let same_entry =
        |one: &Step, other: &Step| one.layer == other.layer && one.images == other.images;
    let groups: Vec<_> = steps.chunk_by(same_entry).collect();
    let shown_groups = &groups[..groups.len().min(page.most)];
    let in_each = if page.is_verbose() { usize::MAX } else { LISTED / shown_groups.len().max(1) };
    for group in shown_groups {
        let (shown, rest) = group.split_at(group.len().min(in_each));
        for step in shown {
            page.line(step_line(step));
        }
        if !rest.is_empty() {
            page.line(format!("and {}; --verbose lists them", counted(rest)));
        }
        let sources: BTreeSet<_> = group.iter().filter_map(|step| step.source.as_ref()).collect();
        page.field("layer", group[0].layer);
        page.field("from", Some(text::some_of(sources, page.most)));
        page.field("touches", Some(page.affected(&group[0].images, &group[0].containers, false)));
        page.line("");
    }
    let rest = &steps[shown_groups.iter().map(|group| group.len()).sum()..];
    if !rest.is_empty() {
        page.line(format!("and {} in other layers; --verbose lists them", counted(rest)));
        page.line("");
    }
}

pub fn advice(page: &mut Page<'_>, all: &[Advice]) {
    let (shown, rest) = all.split_at(all.len().min(page.most));
    for advice in shown {
        page.line(format!("{} {}", paint(BOLD, "By hand:"), paint(PLAIN, &advice.problem)));
        for (number, step) in (1..).zip(&advice.steps) {
            page.line(format!("  {number}. {}", paint(PLAIN, step)));
        }
        page.line("");
    }
    if !rest.is_empty() {
        let problems = count(rest.len(), "problem");
        page.line(format!("and {problems} to mend by hand; --verbose lists them"));
        page.line("");
    }
}
