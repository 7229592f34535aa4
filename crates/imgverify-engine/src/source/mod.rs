//! Other places than a node's content store from which its layers can be had.
//!
//! A source is never trusted. What it offers is hashed as it streams past, and counts only if it
//! is what was asked for.

mod damage;
mod findings;
mod import;
mod pulls;
mod request;

use std::{fmt, io::Read, sync::Arc};

pub use self::{
    damage::{Damage, DamageKind},
    findings::word_damage,
    import::{Destination, ImportTool, Incoming, IncomingArchive, IncomingImage},
    pulls::{DockerHosts, ProviderPaths, PullConfig},
    request::{BlobKind, Need, Reply, Request, Wanted, run_of},
};
use crate::{Digest, Result, Run, run::parallel::lock};

/// Supplies the blobs that a node has discarded or damaged. An `Archive` is one.
///
/// `examples/source.rs` has one for a folder of blobs. A source reports progress with
/// [`Request::plan`] and [`Request::advance`], and learns of cancelling from [`Request::proceed`].
pub trait LayerSource: fmt::Debug + Send + Sync {
    /// What to call it in a report. It must hold no secret.
    fn describe(&self) -> String;

    /// Offers those of the wanted blobs that it has, in any order and from any thread.
    /// It can be asked several times in one run, also for the same blob.
    ///
    /// # Errors
    /// An error ends the run. A blob that cannot be had is none: pass it over, or say why with
    /// [`Wanted::give_up`].
    fn fetch(&self, request: &Request<'_>) -> Result<()>;

    /// The diff IDs of the layers that it holds, if it can list them. It is asked only on a node
    /// that has a snapshot which no manifest there explains, or whose cache lacks the tar headers
    /// of a discarded layer. `request` wants no blob.
    ///
    /// # Errors
    /// An error ends the run.
    fn diff_ids(&self, request: &Request<'_>) -> Result<Vec<Digest>> {
        request.proceed().map(|()| Vec::new())
    }

    /// Reads all that it holds, and says what is damaged. A full scan asks this of a source that
    /// was given to `Node::own_archives`. `request` wants no blob.
    ///
    /// # Errors
    /// An error ends the run. A file that cannot be read is none: it is [`DamageKind::Unread`].
    fn damage(&self, request: &Request<'_>) -> Result<Vec<Damage>> {
        request.proceed().map(|()| Vec::new())
    }

    /// Bytes that change whenever what it holds does, if it can tell that without reading.
    /// While they stay the same, cheaper scans repeat its last [`damage`](Self::damage) from the cache.
    fn version(&self) -> Option<Vec<u8>> {
        None
    }
}

/// A request for no blob.
pub fn empty_request(run: &Run) -> Request<'_> {
    Request::new(run, &[], &|_, _, _| Ok(Reply::Wrong))
}

/// What a receiver made of the bytes that it was offered.
#[derive(Debug)]
pub enum Received<T> {
    /// They are what was wanted, and this came of reading them.
    Accepted(T),
    /// They were read to their end, and are something else.
    Wrong,
    /// The source's stream failed.
    Broken(std::io::Error),
}

impl<T> Received<T> {
    /// Changes what came of reading bytes that were accepted.
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Received<U> {
        match self {
            Self::Accepted(value) => Received::Accepted(change(value)),
            Self::Wrong => Received::Wrong,
            Self::Broken(error) => Received::Broken(error),
        }
    }
}

/// What came of asking for one blob.
#[derive(Debug)]
pub enum Delivery<T> {
    /// The source at this position supplied it.
    From(usize, T),
    /// No source did. These are the reasons that they gave.
    Lacking(Vec<String>),
}

/// Asks each of `sources` in turn for the `needs` that are still open. `receive` gets the position
/// of a need, and the size and the bytes that are offered for it.
pub fn fetch<T: Send>(
    sources: &[Arc<dyn LayerSource>],
    run: &Run,
    needs: &[Need],
    receive: impl Fn(usize, u64, &mut dyn Read) -> Result<Received<T>> + Sync,
) -> Result<Vec<Delivery<T>>> {
    let values: Vec<_> = needs.iter().map(|_| std::sync::Mutex::new(None)).collect();
    let receiver = |position: usize, size: u64, bytes: &mut dyn Read| {
        Ok(match receive(position, size, bytes)? {
            Received::Accepted(value) => {
                *lock(&values[position]) = Some(value);
                Reply::Accepted
            }
            Received::Wrong => Reply::Wrong,
            Received::Broken(error) => Reply::Broken(error),
        })
    };
    let request = Request::new(run, needs, &receiver);
    let mut delivered: Vec<Option<Delivery<T>>> = needs.iter().map(|_| None).collect();
    for (position, source) in sources.iter().enumerate() {
        if request.wanted().next().is_none() {
            break;
        }
        source.fetch(&request)?;
        run.proceed()?;
        for (delivery, value) in delivered.iter_mut().zip(&values) {
            if let Some(value) = lock(value).take() {
                *delivery = Some(Delivery::From(position, value));
            }
        }
    }
    let deliveries = delivered.into_iter().zip(request.into_reasons());
    Ok(deliveries.map(|(found, reasons)| found.unwrap_or(Delivery::Lacking(reasons))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cancel, Error, Options};

    /// Offers the same bytes for everything.
    #[derive(Debug)]
    struct Always(&'static [u8]);

    impl LayerSource for Always {
        fn describe(&self) -> String {
            "a test".into()
        }

        fn fetch(&self, request: &Request<'_>) -> Result<()> {
            for wanted in request.wanted() {
                if !matches!(wanted.offer(self.0.len() as u64, &mut { self.0 })?, Reply::Accepted) {
                    wanted.give_up(format!("it has {} bytes", self.0.len()));
                }
            }
            Ok(())
        }
    }

    /// Reads ten bytes, one at a time, and offers nothing.
    #[derive(Debug)]
    struct Slow;

    impl LayerSource for Slow {
        fn describe(&self) -> String {
            "a test".into()
        }

        fn fetch(&self, request: &Request<'_>) -> Result<()> {
            request.plan(10);
            for _ in 0..10 {
                request.proceed()?;
                request.advance(1);
            }
            Ok(())
        }
    }

    #[test]
    fn a_source_reports_progress_and_stops_when_cancelled() {
        let (cancel, (sender, seen)) = (Cancel::default(), std::sync::mpsc::channel());
        let options = Options::default().cancel_with(cancel.clone()).on_progress(move |progress| {
            sender.send((progress.done, progress.total)).unwrap();
            if progress.done == 2 {
                cancel.cancel();
            }
        });
        let needs = [Need::blob(BlobKind::Layer, Digest::of(b""), 0)];
        let ended = fetch::<()>(&[Arc::new(Slow)], &Run::new(&options), &needs, |_, _, _| {
            Ok(Received::Wrong)
        });
        assert!(matches!(ended, Err(Error::Cancelled)));
        assert_eq!(Vec::from_iter(seen.try_iter()), [(1, Some(10)), (2, Some(10))]);
    }

    #[test]
    fn wrong_bytes_pass_the_request_on_to_the_next_source() {
        let sources: [Arc<dyn LayerSource>; 2] = [Arc::new(Always(b"a")), Arc::new(Always(b"bb"))];
        let needs = [&b"bb"[..], b"a", b"ccc"]
            .map(|bytes| Need::blob(BlobKind::Layer, Digest::of(bytes), bytes.len() as u64));
        let receive = |position: usize, _, bytes: &mut dyn Read| {
            let mut read = Vec::new();
            bytes.read_to_end(&mut read).unwrap();
            Ok(match Digest::of(&read) == needs[position].digest {
                true => Received::Accepted(read.len()),
                false => Received::Wrong,
            })
        };
        let got = fetch(&sources, &Run::new(&Options::default()), &needs, receive).unwrap();
        let [Delivery::From(1, 2), Delivery::From(0, 1), Delivery::Lacking(reasons)] = &got[..]
        else {
            panic!("{got:?}")
        };
        assert_eq!(reasons, &["it has 1 bytes", "it has 2 bytes"]);
    }
}
