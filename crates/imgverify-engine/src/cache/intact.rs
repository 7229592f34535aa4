//! The record of the snapshots and blobs that a scan has found intact on disk, which `--new` skips.

use std::{cmp::Reverse, collections::BTreeMap, io};

use super::{
    Cache, Key,
    record::{Decoder, Encoder, damaged},
};

/// Past this many rows, those that scans saw longest ago are dropped. What they stood for is then
/// checked again.
const MOST_ROWS: usize = 50_000;

/// Names one snapshot's directory or one blob's file. The same content, written again, has another.
pub type Identity = [u8; 32];

/// What a scan has learned about a snapshot or a blob that it saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It is as it should be, and its data is on the disk.
    Intact,
    Damaged,
    /// It was skipped, or could not be compared.
    Unchecked,
}

/// How a row's state came to be known. It is stored as its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Proof {
    Plain = 0,
    /// A direct read found it damaged. The page cache may still have the right bytes.
    DamagedOnDisk = 1,
    /// A scan that trusted the page cache found it intact.
    IntactInMemory = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Row {
    /// Zero if it is intact; else the generation of the record in which damage was last noted.
    damaged_in: u64,
    proof: Proof,
    /// It is higher for a row that a scan has seen more recently.
    seen: u64,
}

/// The record as it was at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IntactRecord {
    /// Counts the updates, so that they can be ordered without a clock.
    generation: u64,
    rows: BTreeMap<Identity, Row>,
}

impl IntactRecord {
    /// A damaged record counts as an empty one: every snapshot is then checked again.
    pub fn load(cache: &Cache) -> Self {
        cache.read(Key::Intact, Self::decode).found().unwrap_or_default()
    }

    /// Leaves out what has never been read from the disk, for a scan that reads the disk.
    pub fn distrust_memory(&mut self) {
        self.rows.retain(|_, row| row.proof != Proof::IntactInMemory);
    }

    pub fn contains(&self, identity: &Identity) -> bool {
        self.rows.get(identity).is_some_and(|row| row.damaged_in == 0)
    }

    /// Whether only a direct read can show that it is mended.
    pub fn needs_direct_read(&self, identity: &Identity) -> bool {
        self.rows.get(identity).is_some_and(|row| row.proof == Proof::DamagedOnDisk)
    }

    /// Adds what was found by a scan that loaded `self` before it read any snapshot. `direct` says
    /// whether it read the disk.
    pub fn update(&self, cache: &Cache, found: &[(Identity, State)], direct: bool) {
        let Some((folder, _lock)) = cache.lock() else { return };
        let current = Self::load(cache);
        let next = current.with(found, self.generation, direct);
        if next.says_the_same_as(&current) || cache.write(Key::Intact, |out| next.encode(out)) {
            return;
        }
        // Without its record a snapshot is checked again, and a removal needs no free space.
        let takes_back = |(identity, state): &(Identity, State)| {
            *state == State::Damaged && current.contains(identity)
        };
        if found.iter().any(takes_back) {
            folder.remove(&Key::Intact.name());
        }
    }

    /// A look that has only seen the same rows again writes nothing.
    fn says_the_same_as(&self, other: &Self) -> bool {
        let meaning = |(identity, row): (&Identity, &Row)| (*identity, row.damaged_in, row.proof);
        self.rows.iter().map(meaning).eq(other.rows.iter().map(meaning))
    }

    /// The next generation, with what was `found` by a scan that began in the generation `began`.
    fn with(&self, found: &[(Identity, State)], began: u64, direct: bool) -> Self {
        let generation = self.generation.saturating_add(1);
        let seen = self.rows.values().map(|row| row.seen).max().unwrap_or(0).saturating_add(1);
        let mut rows = self.rows.clone();
        for (identity, state) in found {
            let (damaged_in, proof) = match (state, rows.get(identity)) {
                (State::Damaged, _) if direct || self.needs_direct_read(identity) => {
                    (generation, Proof::DamagedOnDisk)
                }
                (State::Damaged, _) => (generation, Proof::Plain),
                // Another run found damage, perhaps after this one had read the snapshot.
                (State::Intact, Some(row)) if row.damaged_in > began => (row.damaged_in, row.proof),
                (State::Intact, _) if direct => (0, Proof::Plain),
                (State::Intact, Some(row)) if row.damaged_in == 0 => (0, row.proof),
                (State::Intact, _) => (0, Proof::IntactInMemory),
                (State::Unchecked, Some(row)) => (row.damaged_in, row.proof),
                (State::Unchecked, None) => continue,
            };
            rows.insert(*identity, Row { damaged_in, proof, seen });
        }
        if rows.len() > MOST_ROWS {
            let mut ages: Vec<_> = rows.values().map(|row| Reverse(row.seen)).collect();
            let Reverse(too_old) = *ages.select_nth_unstable(MOST_ROWS).1;
            rows.retain(|_, row| row.seen > too_old || row.seen == seen);
        }
        Self { generation, rows }
    }

    fn encode(&self, out: &mut Encoder<'_>) -> io::Result<()> {
        out.number(self.generation)?;
        out.number(self.rows.len() as u64)?;
        for (identity, row) in &self.rows {
            out.array(identity)?;
            out.number(row.damaged_in)?;
            out.number(row.proof as u64)?;
            out.number(row.seen)?;
        }
        Ok(())
    }

    fn decode(input: &mut Decoder) -> io::Result<Self> {
        let generation = input.number()?;
        // A map that is built at once takes half the room.
        let mut rows = Vec::new();
        for _ in 0..input.number::<u64>()? {
            let (identity, damaged_in) = (input.array()?, input.number()?);
            let proof = match input.number::<u64>()? {
                0 => Proof::Plain,
                1 => Proof::DamagedOnDisk,
                2 => Proof::IntactInMemory,
                _ => return Err(damaged()),
            };
            rows.push((identity, Row { damaged_in, proof, seen: input.number()? }));
        }
        Ok(Self { generation, rows: rows.into_iter().collect() })
    }
}

#[cfg(test)]
mod tests {
    use super::{State::*, *};

    const A: Identity = [1; 32];
    const B: Identity = [2; 32];

    fn scan(cache: &Cache, found: &[(Identity, State)]) -> [bool; 2] {
        IntactRecord::load(cache).update(cache, found, true);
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
        slow.update(&cache, &[(A, Intact), (B, Intact)], true);
        assert_eq!(recorded(&cache), [false, true]);
    }

    #[test]
    fn a_full_record_drops_what_scans_saw_longest_ago() {
        let mut others = Vec::new();
        for number in 1..MOST_ROWS {
            others.push((*blake3::hash(&number.to_le_bytes()).as_bytes(), Intact));
        }
        let record = IntactRecord::default().with(&[(A, Intact), (B, Intact)], 0, true);
        let record = record.with(&[(A, Unchecked)], 1, true);
        let after = |count: usize| {
            let record = record.with(&others[..count], 2, true);
            [A, B].map(|snapshot| record.contains(&snapshot))
        };
        assert_eq!(after(MOST_ROWS - 2), [true, true]);
        assert_eq!(after(MOST_ROWS - 1), [true, false]);
    }
}
