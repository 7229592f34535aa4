//! Bounds on the work that an image can ask of the start check.

/// A step is one command, or about as much work.
const STEPS: usize = 50_000;
/// How deeply processes, functions and compound commands may nest.
const DEPTH: usize = 48;
/// This much text counts as a step, which bounds the memory.
const BYTES_PER_STEP: usize = 256;
const PATHS: usize = 400_000;
/// Searches of one object for one symbol.
const LOOKUPS: usize = 20_000_000;

#[derive(Default)]
pub(super) struct Budget {
    steps: usize,
    depth: usize,
    lookups: usize,
    bytes: usize,
}

impl Budget {
    /// Counts `steps`, and says whether they were within the budget.
    pub(super) fn spend(&mut self, steps: usize) -> bool {
        self.steps = self.steps.saturating_add(steps);
        self.steps <= STEPS
    }

    /// Counts text that an expansion has made.
    pub(super) fn spend_bytes(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.spend(self.bytes / BYTES_PER_STEP);
        self.bytes %= BYTES_PER_STEP;
    }

    /// Counts searches for symbols, and says whether they were within the budget.
    pub(super) fn spend_lookups(&mut self, lookups: usize) -> bool {
        self.lookups += lookups;
        self.lookups <= LOOKUPS
    }

    /// Whether the steps are used up, or too many `paths` have been looked at.
    pub(super) fn is_spent(&self, paths: usize) -> bool {
        self.steps > STEPS || paths > PATHS
    }

    /// The steps that were spent, with the searches for symbols counted as steps too.
    pub(super) fn spent(&self) -> usize {
        self.steps.min(STEPS) + self.lookups.min(LOOKUPS) / (LOOKUPS / STEPS)
    }

    /// Goes one level deeper if that is allowed. [`Self::leave`] must follow.
    pub(super) fn enter(&mut self) -> bool {
        let allowed = self.depth < DEPTH && self.spend(1);
        self.depth += usize::from(allowed);
        allowed
    }

    pub(super) fn leave(&mut self) {
        self.depth -= 1;
    }
}
