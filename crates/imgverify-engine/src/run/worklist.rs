//! Work that gives more work, such as the directories of a tree, shared among threads.

use std::sync::{Condvar, Mutex, PoisonError};

use super::parallel::lock;

/// Items are taken depth first, so that one thread goes through a tree in its order.
pub struct Worklist<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    waiting: Vec<T>,
    /// How many items are being visited, each of which may give more.
    in_hand: usize,
}

impl<T> Worklist<T> {
    pub fn new(first: T) -> Self {
        let state = State { waiting: vec![first], in_hand: 0 };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Visits items, and adds those that `visit` gives, until no thread has any left.
    pub fn drain(&self, mut visit: impl FnMut(T) -> Vec<T>) {
        while let Some(item) = self.take() {
            let _in_hand = InHand(self);
            let more = visit(item);
            lock(&self.state).waiting.extend(more.into_iter().rev());
        }
    }

    fn take(&self) -> Option<T> {
        let must_wait = |state: &mut State<T>| state.waiting.is_empty() && state.in_hand > 0;
        let state = self.changed.wait_while(lock(&self.state), must_wait);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let item = state.waiting.pop()?;
        state.in_hand += 1;
        Some(item)
    }
}

/// Ends a visit, also one that has panicked, which the other threads would wait for without end.
struct InHand<'a, T>(&'a Worklist<T>);

impl<T> Drop for InHand<'_, T> {
    fn drop(&mut self) {
        lock(&self.0.state).in_hand -= 1;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::parallel::on_threads;

    /// The nodes of a binary tree below `end`, in the order in which each thread came to them.
    fn visits(threads: usize, end: u32) -> Vec<Vec<u32>> {
        let list = Worklist::new(1);
        let worker = || {
            let mut seen = Vec::new();
            list.drain(|node| {
                seen.push(node);
                (2 * node..end.min(2 * node + 2)).collect()
            });
            seen
        };
        on_threads(threads, worker).unwrap()
    }

    #[test]
    fn one_thread_goes_depth_first() {
        assert_eq!(visits(1, 8), [[1, 2, 4, 5, 3, 6, 7]]);
    }

    #[test]
    fn several_threads_visit_each_item_once() {
        let mut all = visits(4, 5000).concat();
        all.sort_unstable();
        assert!(all.into_iter().eq(1..5000));
    }
}
