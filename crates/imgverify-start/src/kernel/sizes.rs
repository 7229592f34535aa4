//! The kernel's limits on the arguments and variables of `execve`.

use super::machine::Machine;
use crate::workload::{environment::Environment, text::Text};

/// One string, with its NUL, may fill this many pages.
const PAGES_OF_A_STRING: usize = 32;
/// All strings and their pointers may fill a quarter of the stack, which is 8 MiB unless it was raised.
pub(crate) const TOTAL: usize = 2 << 20;
const POINTER: usize = 8;

/// What is too large.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Oversize {
    /// The command itself is argument 1.
    Argument(usize),
    Variable(String),
    Total,
}

impl Machine {
    pub(crate) fn longest_string(&self) -> usize {
        PAGES_OF_A_STRING * self.page_size as usize
    }

    /// What is certain to be too large, even if nothing follows the known part of each string.
    pub(crate) fn oversize(
        &self,
        arguments: &[Text],
        environment: &Environment,
    ) -> Option<Oversize> {
        let mut total = 0;
        for (index, argument) in arguments.iter().enumerate() {
            let size = argument.prefix().len() + 1;
            if size > self.longest_string() {
                return Some(Oversize::Argument(index + 1));
            }
            total += size + POINTER;
        }
        for (name, value) in environment.exported() {
            let size = name.len() + value.len() + 2;
            if size > self.longest_string() {
                return Some(Oversize::Variable(name.into()));
            }
            total += size + POINTER;
        }
        (total > TOTAL).then_some(Oversize::Total)
    }
}
