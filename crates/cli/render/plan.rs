//! Plans and repairs, as text.

use imgverify::text::{self, count};
use imgverify::{Advice, Plan, Repair, Step, Unfinished};

use super::{
    page::Page,
    style::{BOLD, PLAIN, paint},
};

pub fn planned(page: &mut Page<'_>, plan: &Plan) {
    match plan.steps().len() {
        0 => page.line(paint(BOLD, "There is nothing that a repair would change.")),
        number => page.line(paint(
            BOLD,
            format!(
                "Plan: {}. Nothing has been changed; --apply carries it out.",
                count(number, "step")
            ),
        )),
    }
    page.line("");
    steps(page, plan.steps());
    advice(page, plan.advice());
}

pub fn done(page: &mut Page<'_>, repair: &Repair) {
    match repair.steps.len() {
        0 => page.line(paint(BOLD, "Nothing was changed.")),
        number => page.line(paint(
            BOLD,
            format!("Carried out {}, and verified again.", count(number, "step")),
        )),
    }
    page.field("kept in", repair.quarantine.as_ref().map(|folder| folder.display()));
    let stale = (!repair.recreate.is_empty()).then(|| text::some_of(&repair.recreate, usize::MAX));
    page.field(
        "recreate",
        stale.map(|containers| format!("{containers}: they keep the old bytes while they run")),
    );
    page.line("");
    steps(page, &repair.steps);
}

/// How many steps of an unfinished repair are listed.
const LISTED: usize = 20;

/// The error of a repair that was stopped, and the steps that it had carried out.
pub fn unfinished(unfinished: &Unfinished, verbose: bool) -> String {
    let steps = &unfinished.done.steps;
    let shown = if verbose { steps.len() } else { steps.len().min(LISTED) };
    let mut lines = vec![paint(BOLD, format!("The repair was stopped: {unfinished}"))];
    lines.extend(steps[..shown].iter().map(step_line));
    if shown < steps.len() {
        lines.push(format!("and {} more", text::grouped((steps.len() - shown) as u64)));
    }
    lines.push("The node was not verified again. Another repair finishes the job.\n".into());
    lines.join("\n")
}

fn step_line(step: &Step) -> String {
    format!("{} {}", paint(BOLD, format!("{:16}", step.action)), paint(PLAIN, &step.location))
}

/// Steps that touch the same layer from the same source share one entry.
fn steps(page: &mut Page<'_>, steps: &[Step]) {
    for group in
        steps.chunk_by(|one, other| (one.layer, &one.images) == (other.layer, &other.images))
    {
        let shown = group.len().min(page.most.saturating_mul(4));
        for step in &group[..shown] {
            page.line(step_line(step));
        }
        if shown < group.len() {
            page.line(format!(
                "and {} more; --verbose lists them",
                text::grouped((group.len() - shown) as u64)
            ));
        }
        let sources: std::collections::BTreeSet<_> =
            group.iter().filter_map(|step| step.source.as_ref()).collect();
        page.field("layer", group[0].layer);
        page.field("from", Some(text::some_of(sources, page.most)));
        page.field("touches", Some(page.affected(&group[0].images, &group[0].containers, false)));
        page.line("");
    }
}

pub fn advice(page: &mut Page<'_>, all: &[Advice]) {
    for advice in all {
        page.line(format!("{} {}", paint(BOLD, "By hand:"), paint(PLAIN, &advice.problem)));
        for (number, step) in (1..).zip(&advice.steps) {
            page.line(format!("  {number}. {}", paint(PLAIN, step)));
        }
        page.line("");
    }
}
