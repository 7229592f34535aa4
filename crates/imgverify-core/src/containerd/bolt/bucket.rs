//! A bucket in memory, and the forms in which Go stores numbers and times in it.

use imgverify_engine::run::small_map::SmallMap;
use smallvec::SmallVec;

use super::values::Values;
use crate::inventory::records::Time;

const SECOND: Time = 1_000_000_000;
const YEAR_ONE_TO_1970: Time = 62_135_596_800;

/// A key or a value. Most are short names, numbers and times, which then need no allocation.
pub(crate) type Bytes = SmallVec<[u8; 16]>;

/// A bucket with all that is below it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bucket {
    pub(crate) values: Values,
    pub(crate) buckets: SmallMap<Bytes, Bucket>,
    /// The last number that it gave out.
    pub(crate) sequence: u64,
    /// Whether one of its own pages is damaged, so that it may have had more keys.
    pub(crate) has_lost_page: bool,
}

static EMPTY: Bucket =
    Bucket { values: Values::new(), buckets: SmallMap::new(), sequence: 0, has_lost_page: false };

impl Bucket {
    /// A bucket of which nothing could be read.
    pub(crate) fn lost() -> Self {
        Self { has_lost_page: true, ..Self::default() }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Bucket> {
        self.buckets.get(name.as_bytes())
    }

    /// A bucket that is absent reads as empty.
    pub(crate) fn bucket(&self, name: &str) -> &Bucket {
        self.get(name).unwrap_or(&EMPTY)
    }

    /// A bucket that is absent is made.
    pub(crate) fn bucket_mut(&mut self, name: &str) -> &mut Bucket {
        self.buckets.get_or_insert_with(name.as_bytes().into(), Bucket::default)
    }

    pub(crate) fn children(&self) -> impl Iterator<Item = (String, &Bucket)> {
        self.buckets.iter().map(|(name, bucket)| (String::from_utf8_lossy(name).into(), bucket))
    }

    /// Its keys and values, as text.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (String, String)> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        self.values.iter().map(move |(key, value)| (text(key), text(value)))
    }

    /// Keeps the buckets in the bucket `name` that `keep` accepts.
    pub(crate) fn retain_in(
        &mut self,
        name: &str,
        mut keep: impl FnMut(&str, &mut Bucket) -> bool,
    ) {
        if let Some(bucket) = self.buckets.get_mut(name.as_bytes()) {
            bucket.buckets.retain(|key, child| keep(&String::from_utf8_lossy(key), child));
        }
    }

    /// Whether nothing in it or below it is lost.
    pub(crate) fn is_whole(&self) -> bool {
        !self.has_lost_page && self.buckets.values().all(Self::is_whole)
    }

    /// Whether the bucket at `path` may have had more keys than were read.
    pub(crate) fn may_lack_keys(&self, path: &[&str]) -> bool {
        let mut bucket = self;
        for name in path {
            match bucket.get(name) {
                Some(child) => bucket = child,
                None => break,
            }
        }
        bucket.has_lost_page
    }

    /// Takes it as it is, and all below it.
    pub(crate) fn accept_losses(&mut self) {
        self.has_lost_page = false;
        for bucket in self.buckets.values_mut() {
            bucket.accept_losses();
        }
    }

    pub(crate) fn bytes(&self, key: &str) -> &[u8] {
        self.values.get(key.as_bytes()).unwrap_or_default()
    }

    pub(crate) fn put(&mut self, key: &str, value: impl AsRef<[u8]>) {
        self.values.insert(key.as_bytes(), value.as_ref());
    }

    pub(crate) fn text(&self, key: &str) -> String {
        String::from_utf8_lossy(self.bytes(key)).into()
    }

    /// Go's unsigned varint.
    pub(crate) fn unsigned(&self, key: &str) -> Option<u64> {
        prost::encoding::decode_varint(&mut self.bytes(key)).ok()
    }

    pub(crate) fn put_unsigned(&mut self, key: &str, number: u64) {
        let mut bytes = Vec::new();
        prost::encoding::encode_varint(number, &mut bytes);
        self.put(key, bytes);
    }

    /// Go's signed varint.
    pub(crate) fn signed(&self, key: &str) -> i64 {
        self.unsigned(key).map_or(0, |zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    pub(crate) fn put_signed(&mut self, key: &str, number: i64) {
        self.put_unsigned(key, ((number << 1) ^ (number >> 63)) as u64);
    }

    /// Go's `Time.MarshalBinary`: a version, seconds since the year 1, nanoseconds and the zone.
    pub(crate) fn time(&self, key: &str) -> Time {
        let parse = || {
            let (seconds, rest) = self.bytes(key).get(1..)?.split_first_chunk()?;
            let seconds = Time::from(i64::from_be_bytes(*seconds)) - YEAR_ONE_TO_1970;
            Some(seconds * SECOND + Time::from(i32::from_be_bytes(*rest.first_chunk()?)))
        };
        parse().unwrap_or(0)
    }

    pub(crate) fn put_time(&mut self, key: &str, time: Time) {
        const UTC: i16 = -1;
        let mut bytes = vec![1];
        bytes.extend(((time.div_euclid(SECOND) + YEAR_ONE_TO_1970) as i64).to_be_bytes());
        bytes.extend((time.rem_euclid(SECOND) as i32).to_be_bytes());
        bytes.extend(UTC.to_be_bytes());
        self.put(key, bytes);
    }

    /// A record that was made at `time`.
    pub(crate) fn created_at(time: Time) -> Self {
        let mut record = Self::default();
        record.put_time("createdat", time);
        record.put_time("updatedat", time);
        record
    }

    /// When the newest record in it or below it was written.
    pub(crate) fn newest_time(&self) -> Time {
        let own = self.time("updatedat").max(self.time("createdat"));
        self.buckets.values().map(Self::newest_time).fold(own, Time::max)
    }

    /// When the oldest was made.
    pub(crate) fn oldest_time(&self) -> Time {
        let own =
            if self.bytes("createdat").is_empty() { Time::MAX } else { self.time("createdat") };
        self.buckets.values().map(Self::oldest_time).fold(own, Time::min)
    }
}
