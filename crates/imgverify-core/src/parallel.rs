//! Spreading work over threads.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use crate::{Error, Result, Run};

/// Maps `items` on up to `run.jobs` threads, which take them in order. The results keep that order.
pub fn map<T: Sync, U: Send>(
    run: &Run,
    items: &[T],
    work: impl Fn(&T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut done = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return done };
            let result = run.proceed().and_then(|()| work(item));
            if result.is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
            done.push((index, result));
        }
    };
    let mut results = thread::scope(|scope| {
        // A thread that the system refuses only leaves more for the others.
        let helpers: Vec<_> = (1..run.jobs.min(items.len()))
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, worker).ok())
            .collect();
        let mut results = worker();
        for helper in helpers {
            results.extend(joined(helper.join())?);
        }
        Ok(results)
    })?;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Whether so few of `sizes` are large that each can have two threads within `run.jobs`.
pub fn leaves_threads_idle(run: &Run, sizes: &[u64]) -> bool {
    let largest = sizes.iter().max().copied().unwrap_or(0);
    2 * sizes.iter().filter(|size| **size > largest / 16).count() <= run.jobs
}

/// Runs `work` on a thread of its own and waits for it, so that its runtime does not nest in the caller's.
pub fn apart<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work);
        joined(thread.map_err(internal)?.join())?
    })
}

/// Runs `work` on a thread of its own, so that any async runtime can await it.
pub async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = futures_channel::oneshot::channel();
    thread::Builder::new().spawn(move || drop(sender.send(work()))).map_err(internal)?;
    joined(receiver.await)?
}

pub(crate) fn joined<T, E>(result: Result<T, E>) -> Result<T> {
    result.map_err(|_| internal(io::Error::other("a thread panicked")))
}

pub(crate) fn internal(source: io::Error) -> Error {
    Error::Internal { source }
}
