//! An ordered map that takes little more memory than its entries.
//!
//! A node has hundreds of thousands of directories and database buckets with one or two entries
//! each, and a `BTreeMap` takes room for eleven.

use std::{borrow::Borrow, fmt, iter::Flatten, mem};

use smallvec::SmallVec;

/// A longer run is split, so that an insertion moves few entries however large the map is.
const LONGEST_RUN: usize = 256;

/// Its methods are those of a `BTreeMap`.
#[derive(Clone)]
pub struct SmallMap<K, V> {
    /// The entries in order. No run is empty.
    runs: SmallVec<[Vec<(K, V)>; 1]>,
}

impl<K, V> SmallMap<K, V> {
    pub const fn new() -> Self {
        Self { runs: SmallVec::new_const() }
    }

    pub fn len(&self) -> usize {
        self.runs.iter().map(Vec::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        self.runs.iter().flatten().map(|(key, value)| (key, value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.runs.iter_mut().flatten().map(|(key, value)| (&*key, value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.iter_mut().map(|(_, value)| value)
    }

    pub fn clear(&mut self) {
        self.runs.clear();
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&K, &mut V) -> bool) {
        for run in &mut self.runs {
            run.retain_mut(|(key, value)| keep(key, value));
        }
        self.runs.retain(|run| !run.is_empty());
    }

    fn remove_at(&mut self, (run, position): Place) -> (K, V) {
        let entry = self.runs[run].remove(position);
        if self.runs[run].is_empty() {
            self.runs.remove(run);
        }
        entry
    }

    /// Says where the entry is afterwards.
    fn insert_at(&mut self, (mut run, mut position): Place, entry: (K, V)) -> Place {
        if self.runs.is_empty() {
            self.runs.push(Vec::new());
        } else if self.runs[run].len() == LONGEST_RUN {
            let half = LONGEST_RUN / 2;
            let upper = self.runs[run].split_off(half);
            self.runs[run].shrink_to_fit();
            self.runs.insert(run + 1, upper);
            if position > half {
                (run, position) = (run + 1, position - half);
            }
        }
        let entries = &mut self.runs[run];
        if entries.len() == entries.capacity() {
            entries.reserve_exact(1 + entries.len() / 8);
        }
        entries.insert(position, entry);
        (run, position)
    }
}

/// A run, and a position in it.
type Place = (usize, usize);

impl<K: Ord, V> SmallMap<K, V> {
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (run, position) = self.search(key).ok()?;
        Some(&self.runs[run][position].1)
    }

    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        let (run, position) = self.search(key).ok()?;
        Some(&mut self.runs[run][position].1)
    }

    pub fn contains_key<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.search(key).is_ok()
    }

    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        match self.search(&key) {
            Ok((run, position)) => Some(mem::replace(&mut self.runs[run][position].1, value)),
            Err(place) => {
                self.insert_at(place, (key, value));
                None
            }
        }
    }

    pub fn get_or_insert_with(&mut self, key: K, new: impl FnOnce() -> V) -> &mut V {
        let found = self.search(&key);
        let (run, position) = found.unwrap_or_else(|place| self.insert_at(place, (key, new())));
        &mut self.runs[run][position].1
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let place = self.search(key).ok()?;
        Some(self.remove_at(place).1)
    }

    /// Where `key` is, or else where it belongs.
    fn search<Q: Ord + ?Sized>(&self, key: &Q) -> Result<Place, Place>
    where
        K: Borrow<Q>,
    {
        let Some(later) = self.runs.get(1..) else { return Err((0, 0)) };
        let run = later.partition_point(|run| run[0].0.borrow() <= key);
        match self.runs[run].binary_search_by(|(own, _)| own.borrow().cmp(key)) {
            Ok(position) => Ok((run, position)),
            Err(position) => Err((run, position)),
        }
    }
}

impl<K, V> Default for SmallMap<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: PartialEq, V: PartialEq> PartialEq for SmallMap<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl<K: Eq, V: Eq> Eq for SmallMap<K, V> {}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for SmallMap<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl<K, V> IntoIterator for SmallMap<K, V> {
    type Item = (K, V);
    type IntoIter = Flatten<smallvec::IntoIter<[Vec<(K, V)>; 1]>>;

    fn into_iter(self) -> Self::IntoIter {
        self.runs.into_iter().flatten()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_a_btree_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut small, mut btree) = (SmallMap::new(), BTreeMap::new());
        for value in 0..20_000 {
            let key = random.u16(..3000);
            match random.u16(..3000) {
                0 => {
                    small.retain(|own, _| *own < key / 2 || *own > key);
                    btree.retain(|own, _| *own < key / 2 || *own > key);
                }
                1..600 => assert_eq!(small.remove(&key), btree.remove(&key)),
                600..1200 => assert_eq!(small.get(&key), btree.get(&key)),
                1200..2000 => assert_eq!(small.insert(key, value), btree.insert(key, value)),
                _ => assert_eq!(
                    small.get_or_insert_with(key, || value),
                    btree.entry(key).or_insert(value)
                ),
            }
            assert_eq!(small.len(), btree.len());
        }
        assert!(small.runs.len() > 2);
        assert!(small.into_iter().eq(btree));
    }
}
