//! Follows a shell script, with nothing executed.
//!
//! Each branch through the script is a `State`. Where a condition is not known, both branches
//! are followed. What is not understood ends a branch as undecided, and so raises nothing.

mod arithmetic;
mod builtins;
mod commands;
mod expand;
mod fields;
mod files;
mod flaws;
mod interpreter;
mod invoke;
mod loops;
mod parameters;
mod pattern;
mod refusals;
mod settings;
mod simple;
mod state;
pub(crate) mod syntax;
mod test;
mod variables;

pub(crate) use self::{builtins::is_part_of_bash, files::Presence};
