//! One budget for all start checks of a run.
//!
//! A step is about one simple command. Each check and each image has steps of its own, which
//! nothing else can take. A check that needs more draws on a reserve, of which one image may use
//! only a share.

use std::{
    cell::Cell,
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    sync::Mutex,
};

use imgverify_engine::{report::End, run::parallel::lock};

use crate::{failure::Halt, memo::Memo};

/// The most that one check may take.
const LONGEST_CHECK: usize = 100_000;
const OF_EACH_CHECK: usize = 10_000;
/// Once this many checks on an image have run out, each further one has only a few steps of its own.
const COSTLY_AFTER: usize = 8;
const OF_EACH_CHECK_IF_COSTLY: usize = 400;
const OF_EACH_IMAGE: usize = 50_000;
const RESERVE: usize = 1_000_000;
const SHARE_OF_RESERVE: usize = 250_000;
/// This much text, made or scanned, counts as a step. That bounds the memory too.
const BYTES_PER_STEP: usize = 256;
/// How deeply processes, functions and compound commands may nest.
const DEPTH: usize = 48;

/// What the start checks of one run may do, and what they have worked out already.
#[derive(Default)]
pub struct Budget {
    accounts: Mutex<Accounts>,
    pub(crate) memo: Memo,
    /// Its keys are random, so that no input can make two hashes collide.
    pub(crate) hasher: RandomState,
}

#[derive(Default)]
struct Accounts {
    images: HashMap<u64, Account>,
    /// The steps that were taken from the reserve.
    drawn: usize,
}

struct Account {
    /// The image's own steps. What its checks leave over fills them up again.
    own: usize,
    /// What it may still take from the reserve.
    share: usize,
    /// How many of its checks have run out.
    ran_out: usize,
}

impl Account {
    /// What the next check may take without the reserve.
    fn available(&self) -> usize {
        self.own + if self.ran_out < COSTLY_AFTER { OF_EACH_CHECK } else { OF_EACH_CHECK_IF_COSTLY }
    }
}

impl Accounts {
    fn of(&mut self, image: u64) -> &mut Account {
        self.images.entry(image).or_insert(Account {
            own: OF_EACH_IMAGE,
            share: SHARE_OF_RESERVE,
            ran_out: 0,
        })
    }
}

impl Budget {
    /// Begins one check. `image` is the same for all checks on one root filesystem.
    pub fn meter(&self, image: impl Hash) -> Meter<'_> {
        let image = self.hasher.hash_one(image);
        let mut accounts = lock(&self.accounts);
        let reserve = RESERVE.saturating_sub(accounts.drawn);
        let account = accounts.of(image);
        let limit = LONGEST_CHECK.min(account.available() + account.share.min(reserve));
        Meter {
            budget: self,
            image,
            limit,
            bytes: Cell::new(0),
            read: Cell::new(0),
            depth: Cell::new(0),
        }
    }
}

/// Counts the work of one check, and charges the budget for it when it is dropped.
pub struct Meter<'a> {
    pub(crate) budget: &'a Budget,
    image: u64,
    /// In steps.
    pub(crate) limit: usize,
    /// All work so far, in bytes.
    bytes: Cell<usize>,
    /// The bytes of the files that were read.
    pub(crate) read: Cell<usize>,
    depth: Cell<usize>,
}

impl Meter<'_> {
    /// Counts `steps`, and says whether they were within the budget.
    pub fn spend(&self, steps: usize) -> bool {
        self.spend_bytes(steps.saturating_mul(BYTES_PER_STEP))
    }

    /// Counts text that is made or scanned, and says whether it was within the budget.
    pub fn spend_bytes(&self, bytes: usize) -> bool {
        self.bytes.set(self.bytes.get().saturating_add(bytes));
        !self.is_spent()
    }

    /// As [`Self::spend_bytes`], for a step that ends the check if it is past the budget.
    pub(crate) fn charge(&self, bytes: usize) -> Result<(), Halt> {
        if self.spend_bytes(bytes) { Ok(()) } else { Err(Halt::Undecided(End::Limit)) }
    }

    /// Whether the check has run out. Nothing that it works out from then on counts.
    pub fn is_spent(&self) -> bool {
        self.bytes.get() > self.limit * BYTES_PER_STEP
    }

    pub(crate) fn spent(&self) -> usize {
        self.limit.min(self.bytes.get() / BYTES_PER_STEP)
    }

    pub(crate) fn left(&self) -> usize {
        self.limit - self.spent()
    }

    /// Goes one level deeper if that is allowed. [`Self::leave`] must follow.
    pub(crate) fn enter(&self) -> bool {
        let allowed = self.depth.get() < DEPTH && self.spend(1);
        self.depth.set(self.depth.get() + usize::from(allowed));
        allowed
    }

    pub(crate) fn leave(&self) {
        self.depth.set(self.depth.get() - 1);
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        let mut accounts = lock(&self.budget.accounts);
        let account = accounts.of(self.image);
        let own = account.available();
        account.ran_out += usize::from(self.is_spent());
        let drawn = self.spent().saturating_sub(own);
        account.own = own.saturating_sub(self.spent()).min(OF_EACH_IMAGE);
        account.share = account.share.saturating_sub(drawn);
        accounts.drawn += drawn;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps that `checks` on `image` take if none of them ever ends.
    fn exhaust(budget: &Budget, image: usize, checks: usize) -> usize {
        let take_all = |_| {
            let meter = budget.meter(image);
            assert!(!meter.spend(usize::MAX));
            meter.spent()
        };
        (0..checks).map(take_all).sum()
    }

    #[test]
    fn a_costly_image_takes_only_its_share() {
        let budget = Budget::default();
        let of_checks =
            COSTLY_AFTER * OF_EACH_CHECK + (1000 - COSTLY_AFTER) * OF_EACH_CHECK_IF_COSTLY;
        assert_eq!(exhaust(&budget, 0, 1000), of_checks + OF_EACH_IMAGE + SHARE_OF_RESERVE);
        assert_eq!(budget.meter(1).limit, LONGEST_CHECK);
    }

    #[test]
    fn with_the_reserve_gone_each_image_and_each_check_still_has_its_own() {
        let budget = Budget::default();
        let spent: usize = (0..20).map(|image| exhaust(&budget, image, 5)).sum();
        assert_eq!(spent, 100 * OF_EACH_CHECK + 20 * OF_EACH_IMAGE + RESERVE);
        assert!(budget.meter(20).spend(OF_EACH_IMAGE));
        assert!((0..10_000).all(|_| budget.meter(0).spend(OF_EACH_CHECK)));
    }
}
