//! Pairs directories with snapshots by when they were made. A container's own files are in no
//! layer, so nothing else tells whose they are.
//!
//! A snapshotter makes the directory, and containerd then records the snapshot. Where only one
//! directory is waiting for its record at that moment, it is that snapshot's.

use std::collections::VecDeque;

use crate::inventory::records::Time;

/// A directory that has waited this long has no record. native copies a whole image meanwhile.
const LONGEST_WAIT: Time = 60_000_000_000;

/// `directories` are times of birth and ids, and `snapshots` are the times of records. Returns
/// the directory of each snapshot for which there is no doubt.
pub(super) fn pair(directories: &[(Time, u64)], snapshots: &[Time]) -> Vec<Option<u64>> {
    let mut births = directories.to_vec();
    births.sort_unstable();
    let mut births = births.into_iter().peekable();
    let mut order: Vec<_> = (0..snapshots.len()).collect();
    order.sort_by_key(|position| snapshots[*position]);

    let mut pairs = vec![None; snapshots.len()];
    let mut waiting = VecDeque::new();
    let mut is_in_doubt = false;
    for position in order {
        let recorded = snapshots[position];
        while waiting.front().is_some_and(|(born, _)| *born < recorded - LONGEST_WAIT) {
            waiting.pop_front();
        }
        is_in_doubt &= !waiting.is_empty();
        while let Some((born, id)) = births.next_if(|(born, _)| *born <= recorded) {
            if born >= recorded - LONGEST_WAIT {
                waiting.push_back((born, id));
            }
        }
        is_in_doubt |= waiting.len() > 1;
        let oldest = waiting.pop_front();
        if !is_in_doubt {
            pairs[position] = oldest.map(|(_, id)| id);
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_directory_that_waits_alone_is_paired() {
        let late = 2 * LONGEST_WAIT;
        type Case<'a> = (&'a [(Time, u64)], &'a [Time], &'a [Option<u64>]);
        let cases: [Case<'_>; 6] = [
            (&[(10, 1), (30, 2)], &[40, 20], &[Some(2), Some(1)]),
            // Two were made at once, and a third before the second had its record.
            (&[(10, 1), (11, 2), (21, 3)], &[20, 22, 24], &[None, None, None]),
            (&[(10, 1), (11, 2), (50, 3)], &[20, 22, 60], &[None, None, Some(3)]),
            // A leftover casts doubt only for a while.
            (&[(5, 1), (10, 2), (late, 3)], &[20, late + 1], &[None, Some(3)]),
            (&[(5, 1)], &[late], &[None]),
            (&[(30, 1)], &[20], &[None]),
        ];
        for (directories, snapshots, expected) in cases {
            assert_eq!(pair(directories, snapshots), expected, "{directories:?} {snapshots:?}");
        }
    }
}
