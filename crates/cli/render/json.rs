//! The JSON report: one line.

use imgverify::{Advice, Container, Halt, Repair, Report, Space, Step};
use schemars::JsonSchema;
use serde::Serialize;

use super::Outcome;

/// What `--format json` prints.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(title = "imgverify report")]
enum Line<'a> {
    /// The run took place.
    Report {
        #[serde(flatten)]
        report: &'a Report,
        /// What `repair` would do.
        #[serde(skip_serializing_if = "Option::is_none")]
        plan: Option<Changes<'a>>,
        /// What `repair --apply` did. The rest of the report is the node after that.
        #[serde(skip_serializing_if = "Option::is_none")]
        repair: Option<Changes<'a>>,
    },
    /// It could not run.
    Error {
        /// The version of this format.
        schema: u32,
        #[schemars(extend("const" = "error"))]
        verdict: &'static str,
        /// Why, and what to do.
        error: &'a str,
        #[serde(flatten)]
        node: Option<&'a NodeName>,
        /// When the run ended, in RFC 3339.
        finished: String,
        /// What `repair --apply` had done by then, if it had changed anything.
        #[serde(skip_serializing_if = "Option::is_none")]
        repair: Option<Changes<'a>>,
    },
}

/// Which node a run was for.
#[derive(Serialize, JsonSchema)]
pub struct NodeName {
    /// The node's name.
    pub node: String,
    /// A hash that tells two machines of one name apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Changes<'a> {
    /// The changes to the node.
    steps: &'a [Step],
    /// What is left to do by hand.
    advice: &'a [Advice],
    /// In a plan, what the steps need of each filesystem.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    space: &'a [Space],
    /// The folder that holds what was displaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    quarantine: Option<String>,
    /// Running containers that keep the old bytes until they are created again.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    recreate: &'a [Container],
    /// Why the repair left damage that it could have mended.
    #[serde(skip_serializing_if = "Option::is_none")]
    halted: Option<Halt>,
}

impl<'a> Changes<'a> {
    fn of(done: &'a Repair) -> Self {
        Self {
            steps: &done.steps,
            advice: &done.advice,
            space: &[],
            quarantine: done.quarantine.as_ref().map(|folder| folder.display().to_string()),
            recreate: &done.recreate,
            halted: done.halted,
        }
    }
}

pub fn outcome(outcome: Outcome<'_>) -> String {
    let (plan, repair) = match outcome {
        Outcome::Report(_) => (None, None),
        Outcome::Plan(plan) => (
            Some(Changes {
                steps: plan.steps(),
                advice: plan.advice(),
                space: plan.space(),
                ..Changes::default()
            }),
            None,
        ),
        Outcome::Repair(done) => (None, Some(Changes::of(done))),
    };
    line(&Line::Report { report: outcome.report(), plan, repair })
}

pub fn error(error: &str, node: Option<&NodeName>) -> String {
    error_after(error, node, None)
}

/// An error, with what a repair had `done` before it.
pub fn error_after(error: &str, node: Option<&NodeName>, done: Option<&Repair>) -> String {
    line(&Line::Error {
        schema: 1,
        verdict: "error",
        error,
        node,
        finished: jiff::Timestamp::now().to_string(),
        repair: done.map(Changes::of),
    })
}

/// `value` as one line that is safe to print.
pub fn line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("a report has only string keys");
    let mut safe = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        // JSON lets these stand, and terminals and log readers act on them.
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe + "\n"
}

pub fn schema() -> String {
    let generator = schemars::generate::SchemaSettings::default().for_serialize().into_generator();
    format!("{:#}\n", generator.into_root_schema_for::<Line<'_>>().as_value())
}
