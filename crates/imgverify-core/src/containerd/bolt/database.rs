//! Reads a bbolt file that may be in use, and takes no lock.
//!
//! A running containerd holds an exclusive lock, and a shared one would block its restart. Pages
//! that one transaction frees can be overwritten by the next but one, before any meta page shows
//! it, so a read counts only if the newest transaction is the same before and after.

use std::{io, time::Duration};

use super::{
    Bucket, Pages,
    bucket::Bytes,
    read::{DEPTH, Meta, Transaction},
};
use crate::inventory::records::Damage;

/// Tries at one small read before the file counts as too busy.
const TRIES: usize = 500;
/// Tries at a bucket with all that is below it.
const DEEP_TRIES: usize = 2;

/// Takes the records of a database one at a time, so that its tree is never held whole.
pub(crate) trait Sink {
    /// Whether the buckets in the bucket at `path` are to be added one by one. It is asked of the
    /// root, and of the buckets in a table.
    fn is_table(&self, path: &[Bytes]) -> bool;

    /// Takes a bucket of a table. Of one that is a table itself, only the sequence is sure to be there.
    fn add(&mut self, path: &[Bytes], bucket: &Bucket);

    /// Forgets all that was added.
    fn clear(&mut self);
}

/// Takes nothing, which leaves the tree whole.
struct NoSink;

impl Sink for NoSink {
    fn is_table(&self, _: &[Bytes]) -> bool {
        false
    }

    fn add(&mut self, _: &[Bytes], _: &Bucket) {}

    fn clear(&mut self) {}
}

/// Gives `sink` the records of a tree that is in memory.
pub(crate) fn feed(sink: &mut dyn Sink, root: &Bucket) {
    feed_from(sink, &mut Vec::new(), root);
}

fn feed_from(sink: &mut dyn Sink, path: &mut Vec<Bytes>, bucket: &Bucket) {
    if !sink.is_table(path) {
        return;
    }
    for (name, child) in bucket.buckets.iter() {
        path.push(name.clone());
        feed_from(sink, path, child);
        sink.add(path, child);
        path.pop();
    }
}

/// All that can be reached in a database, and what stands in the way of the rest.
#[derive(Debug, Default)]
pub(crate) struct Database {
    pub(crate) root: Bucket,
    pub(crate) damage: Vec<Damage>,
    /// The number of its newest transaction. Absent if neither meta page is valid.
    pub(crate) transaction: Option<u64>,
    /// Whether the file is shorter than its meta page says.
    pub(crate) is_cut_short: bool,
}

impl Database {
    pub(crate) fn read(file: &dyn Pages) -> io::Result<Self> {
        Self::read_into(file, &mut NoSink)
    }

    /// The root lacks what `sink` has taken.
    pub(crate) fn read_into(file: &dyn Pages, sink: &mut dyn Sink) -> io::Result<Self> {
        let mut database = Self::default();
        let is_table = sink.is_table(&[]);
        database.root = database.load(file, &mut Vec::new(), is_table, sink)?.unwrap_or_default();
        database.damage.sort_by_key(|damage| damage.page);
        database.damage.dedup();
        if let Some(meta) = Meta::newest(&Meta::both(file)?) {
            database.transaction = Some(meta.transaction);
            let last_page = meta.pages.saturating_sub(1).saturating_mul(meta.page_size);
            database.is_cut_short = file.read(last_page, meta.page_size)?.is_none();
        }
        Ok(database)
    }

    /// The number of the newest transaction in `file`.
    pub(crate) fn last_transaction(file: &dyn Pages) -> Option<u64> {
        Some(Meta::newest(&Meta::both(file).ok()?)?.transaction)
    }

    /// Reads the bucket at `path` in one transaction, or, if the file is too busy for that, one
    /// child at a time. It is absent if it has been deleted since its name was read.
    fn load(
        &mut self,
        file: &dyn Pages,
        path: &mut Vec<Bytes>,
        is_table: bool,
        sink: &mut dyn Sink,
    ) -> io::Result<Option<Bucket>> {
        for attempt in 0..TRIES {
            // A sink can only forget everything, so a table is read at once only with the whole file.
            let may_be_deep = path.is_empty() || !is_table;
            let deep = (attempt < DEEP_TRIES && may_be_deep) || path.len() >= DEPTH;
            let metas = Meta::both(file)?;
            let mut read = Transaction::new(file, Meta::newest(&metas));
            read.check_metas(&metas)?;
            let mut bucket = if deep && is_table {
                Some(read.root_into(sink)?)
            } else {
                read.bucket_at(path, deep)?
            };
            if Meta::both(file)? != metas {
                if path.is_empty() {
                    sink.clear();
                }
                std::thread::sleep(Duration::from_micros(20 * attempt as u64));
                continue;
            }
            self.damage.extend(read.damage);
            if !deep && let Some(bucket) = &mut bucket {
                self.load_children(file, path, bucket, is_table, sink)?;
            }
            return Ok(bucket);
        }
        Err(io::Error::other("it changes too fast to be read"))
    }

    /// Reads the buckets that `bucket` only names.
    fn load_children(
        &mut self,
        file: &dyn Pages,
        path: &mut Vec<Bytes>,
        bucket: &mut Bucket,
        is_table: bool,
        sink: &mut dyn Sink,
    ) -> io::Result<()> {
        for (name, _) in std::mem::take(&mut bucket.buckets) {
            path.push(name.clone());
            match self.load(file, path, is_table && sink.is_table(path), sink)? {
                Some(child) if is_table => sink.add(path, &child),
                Some(child) => drop(bucket.buckets.insert(name, child)),
                None => {}
            }
            path.pop();
        }
        Ok(())
    }
}
