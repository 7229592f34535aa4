//! The record of the snapshots and blobs that a scan has found intact on disk, which `--new` skips.

use std::{collections::BTreeMap, io, time::SystemTime};

use super::{
    Cache, DAY, Key, RETENTION,
    record::{Decoder, Encoder},
};
use crate::error;

/// Names one snapshot's directory or one blob's file. The same content, written again, has another.
pub(crate) type Identity = [u8; 32];

/// What a scan has learned about a snapshot or a blob that it saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// It is as it should be, and its data is on the disk.
    Intact,
    Damaged,
    /// A direct read found it damaged. The page cache may still have the right bytes.
    DamagedOnDisk,
    /// It was skipped, or could not be compared.
    Unchecked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Row {
    /// Zero if it is intact; else the generation of the record in which damage was last noted.
    damaged_in: u64,
    /// Whether a direct read found that damage.
    on_disk: bool,
    /// The day on which a scan last saw it, counted from 1970.
    seen: u64,
}

/// The record as it was at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct IntactRecord {
    /// Counts the updates, so that they can be ordered without a clock.
    generation: u64,
    rows: BTreeMap<Identity, Row>,
}

impl IntactRecord {
    /// A damaged record counts as an empty one: every snapshot is then checked again.
    pub(crate) fn load(cache: &Cache) -> Self {
        cache.read(Key::Intact, Self::decode).found().unwrap_or_default()
    }

    pub(crate) fn contains(&self, identity: &Identity) -> bool {
        self.rows.get(identity).is_some_and(|row| row.damaged_in == 0)
    }

    /// Whether only a direct read can show that it is mended.
    pub(crate) fn needs_direct_read(&self, identity: &Identity) -> bool {
        self.rows.get(identity).is_some_and(|row| row.on_disk)
    }

    /// Adds what was found by a scan that loaded `self` before it read any snapshot.
    pub(crate) fn update(&self, cache: &Cache, found: &[(Identity, State)]) {
        let Some(folder) = cache.folder() else { return };
        let _lock = match folder.lock() {
            Ok(lock) => lock,
            Err(source) => return cache.fail(error::writing(&cache.path)(source)),
        };
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let current = Self::load(cache);
        let next = current.with(found, self.generation, since_1970.as_secs() / DAY.as_secs());
        if next.rows == current.rows || cache.write(Key::Intact, |out| next.encode(out)) {
            return;
        }
        // Without its record a snapshot is checked again, and a removal needs no free space.
        let takes_back = |(identity, state): &(Identity, State)| {
            matches!(state, State::Damaged | State::DamagedOnDisk) && current.contains(identity)
        };
        if found.iter().any(takes_back) {
            folder.remove(&Key::Intact.name());
        }
    }

    /// The next generation, with what was `found` by a scan that began in the generation `began`.
    fn with(&self, found: &[(Identity, State)], began: u64, today: u64) -> Self {
        let generation = self.generation.saturating_add(1);
        let mut rows = self.rows.clone();
        for (identity, state) in found {
            let before = rows.get(identity).map(|row| row.damaged_in);
            let damaged_in = match (state, before) {
                (State::Damaged | State::DamagedOnDisk, _) => generation,
                // Another run found damage, perhaps after this one had read the snapshot.
                (State::Intact, Some(damaged_in)) if damaged_in > began => damaged_in,
                (State::Intact, _) => 0,
                (State::Unchecked, Some(damaged_in)) => damaged_in,
                (State::Unchecked, None) => continue,
            };
            // A board with no battery boots in 1970.
            let seen = rows.get(identity).map_or(today, |row| row.seen.max(today));
            let on_disk = *state == State::DamagedOnDisk
                || (damaged_in != 0 && self.needs_direct_read(identity));
            rows.insert(*identity, Row { damaged_in, on_disk, seen });
        }
        let retention = RETENTION.as_secs() / DAY.as_secs();
        rows.retain(|_, row| today.saturating_sub(row.seen) <= retention);
        Self { generation, rows }
    }

    fn encode(&self, out: &mut Encoder<'_>) -> io::Result<()> {
        out.number(self.generation)?;
        out.number(self.rows.len() as u64)?;
        for (identity, row) in &self.rows {
            out.array(identity)?;
            out.number(row.damaged_in)?;
            out.number(u64::from(row.on_disk))?;
            out.number(row.seen)?;
        }
        Ok(())
    }

    fn decode(input: &mut Decoder) -> io::Result<Self> {
        let generation = input.number()?;
        let mut rows = BTreeMap::new();
        for _ in 0..input.number::<u64>()? {
            let (identity, damaged_in) = (input.array()?, input.number()?);
            let on_disk = input.number::<u64>()? != 0;
            rows.insert(identity, Row { damaged_in, on_disk, seen: input.number()? });
        }
        Ok(Self { generation, rows })
    }
}

#[cfg(test)]
mod tests {
    use super::{State::*, *};

    const A: Identity = [1; 32];
    const B: Identity = [2; 32];

    fn scan(cache: &Cache, found: &[(Identity, State)]) -> [bool; 2] {
        IntactRecord::load(cache).update(cache, found);
        recorded(cache)
    }

    fn recorded(cache: &Cache) -> [bool; 2] {
        let record = IntactRecord::load(cache);
        [A, B].map(|snapshot| record.contains(&snapshot))
    }

    #[test]
    fn damage_takes_the_record_back_until_a_later_scan_finds_none() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path());
        assert_eq!(scan(&cache, &[(A, Intact), (B, Unchecked)]), [true, false]);
        assert_eq!(scan(&cache, &[(A, Unchecked), (B, Intact)]), [true, true]);
        assert_eq!(scan(&cache, &[(A, Damaged)]), [false, true]);
        assert_eq!(scan(&cache, &[(A, Unchecked)]), [false, true]);
        assert_eq!(scan(&cache, &[(A, Intact)]), [true, true]);
    }

    #[test]
    fn a_slow_scan_does_not_undo_what_a_later_one_found() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path());
        let slow = IntactRecord::load(&cache);
        scan(&cache, &[(A, Damaged)]);
        slow.update(&cache, &[(A, Intact), (B, Intact)]);
        assert_eq!(recorded(&cache), [false, true]);
    }

    #[test]
    fn a_snapshot_that_no_scan_sees_is_forgotten() {
        let record = IntactRecord::default().with(&[(A, Intact), (B, Intact)], 0, 100);
        let on_day = |day| {
            let record = record.with(&[(A, Unchecked)], 1, day);
            [A, B].map(|snapshot| record.contains(&snapshot))
        };
        assert_eq!(on_day(130), [true, true]);
        assert_eq!(on_day(131), [true, false]);
    }
}
