//! Spreading work over threads.

use std::{
    cmp::Reverse,
    io,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use crate::{Cancel, Error, Options, Result, Run};

/// Locks `mutex`, even if a thread has panicked with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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
    let parts = on_threads(run.jobs.min(items.len()), worker)?;
    let mut results = Vec::from_iter(parts.into_iter().flatten());
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs `worker` on this thread, and on others up to `threads` in all. The workers must share one
/// store of work: a thread that the system refuses only leaves more for the others.
pub fn on_threads<U: Send>(threads: usize, worker: impl Fn() -> U + Sync) -> Result<Vec<U>> {
    thread::scope(|scope| {
        let helpers: Vec<_> = (1..threads)
            .filter_map(|_| thread::Builder::new().spawn_scoped(scope, &worker).ok())
            .collect();
        let mut results = vec![worker()];
        for helper in helpers {
            results.push(joined(helper.join())?);
        }
        Ok(results)
    })
}

/// Runs `first` and `second`, side by side if the run may have two threads.
pub fn both<T: Send, U>(
    run: &Run,
    first: impl FnOnce() -> T + Send,
    second: impl FnOnce() -> U,
) -> Result<(T, U)> {
    if run.jobs < 2 {
        return Ok((first(), second()));
    }
    thread::scope(|scope| {
        let first = thread::Builder::new().spawn_scoped(scope, first).map_err(internal)?;
        let second = second();
        Ok((joined(first.join())?, second))
    })
}

/// Like [`map`], for items of very different sizes. The largest start first, so that no thread is
/// left with one at the end. If few are large, `work` is told how many threads each of those may use.
pub fn map_by_size<T: Sync, U: Send>(
    run: &Run,
    items: &[T],
    size_of: impl Fn(&T) -> u64,
    work: impl Fn(&T, usize) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let mut order: Vec<_> = items.iter().map(size_of).zip(0..).collect();
    order.sort_by_key(|(size, _)| Reverse(*size));
    let largest = order.first().map_or(0, |(size, _)| *size);
    let large = order.partition_point(|(size, _)| *size > largest / 16);
    let share = run.jobs / large.max(1);
    let (shared, rest) = order.split_at(if share > 1 { large } else { 0 });

    let mut results = Vec::new();
    for (part, threads) in [(shared, share), (rest, 1)] {
        let work = |&(_, index): &(u64, usize)| Ok((index, work(&items[index], threads)?));
        results.extend(map(run, part, work)?);
    }
    results.sort_unstable_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// Runs `work` on a thread of its own and waits for it, so that its runtime does not nest in the caller's.
pub fn apart<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, work);
        joined(thread.map_err(internal)?.join())?
    })
}

/// Runs `work` on a thread of its own, so that any async runtime can await it. If the future is
/// dropped, a run with the options that `work` gets is cancelled.
pub async fn unblock<T: Send + 'static>(
    options: &Options,
    work: impl FnOnce(&Options) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (options, abandon) = options.abandonable();
    let _guard = CancelOnDrop(abandon);
    let (sender, receiver) = futures_channel::oneshot::channel();
    thread::Builder::new().spawn(move || drop(sender.send(work(&options)))).map_err(internal)?;
    joined(receiver.await)?
}

struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

pub fn joined<T, E>(result: Result<T, E>) -> Result<T> {
    result.map_err(|_| internal(io::Error::other("a thread panicked")))
}

pub fn internal(source: io::Error) -> Error {
    Error::Internal { source }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::mpsc,
        task::{Context, Waker},
    };

    use super::*;

    #[test]
    fn few_large_items_share_the_threads() {
        let run = Run::new(&Options::default().jobs(4));
        let threads = |sizes: &[u64]| {
            map_by_size(&run, sizes, |size| *size, |_, threads| Ok(threads)).unwrap()
        };
        assert_eq!(threads(&[1, 900, 2]), [1, 4, 1]);
        assert_eq!(threads(&[500, 1, 900]), [2, 1, 2]);
        assert_eq!(threads(&[500, 700, 900, 1]), [1; 4]);
    }

    #[test]
    fn dropping_the_future_cancels_its_run_and_no_other() {
        let options = Options::default().cancel_with(Cancel::default());
        let (ask, asked) = mpsc::channel();
        let (answer, answers) = mpsc::channel();
        let mut future = Box::pin(unblock(&options, move |options| {
            let run = Run::new(options);
            for () in asked {
                answer.send(run.proceed()).unwrap();
            }
            Ok(())
        }));
        assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        ask.send(()).unwrap();
        assert!(answers.recv().unwrap().is_ok());

        drop(future);
        ask.send(()).unwrap();
        assert!(matches!(answers.recv().unwrap(), Err(Error::Cancelled)));
        assert!(Run::new(&options).proceed().is_ok());
    }
}
