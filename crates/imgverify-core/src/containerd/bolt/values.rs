//! The keys and values of a bucket, packed: a large store has a million, most of a few bytes.

use std::fmt;

use bstr::ByteSlice;
use prost::encoding::{decode_varint, encode_varint};
use smallvec::SmallVec;

/// A longer run is split, so that a lookup or a change takes few pairs however many there are.
const LONGEST_RUN: usize = 32;

type Pair<'a> = (&'a [u8], &'a [u8]);

/// An ordered map of bytes.
#[derive(Clone, Default)]
pub(crate) struct Values {
    /// The pairs in order, each key and value after its length. No run is empty.
    runs: SmallVec<[Box<[u8]>; 1]>,
}

impl Values {
    pub(super) const fn new() -> Self {
        Self { runs: SmallVec::new_const() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Pair<'_>> {
        self.runs.iter().flat_map(|run| unpack(run))
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let mut pairs = unpack(self.runs.get(self.run_of(key))?);
        pairs.find(|(own, _)| *own == key).map(|(_, value)| value)
    }

    pub(crate) fn insert(&mut self, key: &[u8], value: &[u8]) {
        self.replace(key, Some(value));
    }

    pub(crate) fn remove(&mut self, key: &[u8]) {
        self.replace(key, None);
    }

    fn replace(&mut self, key: &[u8], value: Option<&[u8]>) {
        let position = self.run_of(key);
        let run = if self.is_empty() { Box::default() } else { self.runs.remove(position) };
        let others = unpack(&run).filter(|(own, _)| *own != key);
        let changed: Self = others.chain(value.map(|value| (key, value))).collect();
        self.runs.insert_many(position, changed.runs);
    }

    /// The run that has `key`, or should have it.
    fn run_of(&self, key: &[u8]) -> usize {
        let later = self.runs.get(1..).unwrap_or_default();
        later.partition_point(|run| unpack(run).next().is_some_and(|(first, _)| first <= key))
    }
}

/// Of two pairs with one key, the first counts.
impl<'a> FromIterator<Pair<'a>> for Values {
    fn from_iter<I: IntoIterator<Item = Pair<'a>>>(pairs: I) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        if pairs.is_empty() {
            return Self::new();
        }
        pairs.sort_by_key(|(key, _)| *key);
        pairs.dedup_by_key(|(key, _)| *key);
        let in_each_run = pairs.len().div_ceil(pairs.len().div_ceil(LONGEST_RUN));
        Self { runs: pairs.chunks(in_each_run).map(pack).collect() }
    }
}

fn pack(pairs: &[Pair<'_>]) -> Box<[u8]> {
    let fields = || pairs.iter().flat_map(|(key, value)| [key, value]);
    let size = fields().map(|field| prost::length_delimiter_len(field.len()) + field.len()).sum();
    let mut run = Vec::with_capacity(size);
    for field in fields() {
        encode_varint(field.len() as u64, &mut run);
        run.extend_from_slice(field);
    }
    run.into()
}

fn unpack(mut run: &[u8]) -> impl Iterator<Item = Pair<'_>> {
    let mut field = move || {
        if run.is_empty() {
            return None;
        }
        let size = decode_varint(&mut run).ok()?;
        run.split_off(..size as usize)
    };
    std::iter::from_fn(move || Some((field()?, field()?)))
}

impl PartialEq for Values {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Values {}

impl fmt::Debug for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.iter().map(|(key, value)| (key.as_bstr(), value.as_bstr()));
        f.debug_map().entries(pairs).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_a_btree_map() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut packed, mut btree) = (Values::new(), BTreeMap::new());
        for _ in 0..5000 {
            let key = random.u16(..400).to_string().into_bytes();
            if random.usize(..3) == 0 {
                packed.remove(&key);
                btree.remove(&key);
            } else {
                let value = vec![random.u8(..); random.usize(..300)];
                packed.insert(&key, &value);
                btree.insert(key, value);
            }
            let key = random.u16(..400).to_string().into_bytes();
            assert_eq!(packed.get(&key), btree.get(&key).map(Vec::as_slice));
        }
        assert!(packed.runs.len() > 2);
        assert!(packed.iter().eq(btree.iter().map(|(key, value)| (&key[..], &value[..]))));
        for key in btree.keys() {
            packed.remove(key);
        }
        assert!(packed.is_empty());
    }
}
