//! What the commands that have run so far may have done to the container's files.

use std::rc::Rc;

use imgverify_engine::fs::path;

use crate::kernel::access::Credentials;

/// With more changes than this, they are taken to apply everywhere.
const MOST: usize = 64;

/// What a command may do to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    /// Change its owner.
    Owner,
    /// Change its mode.
    Mode,
    /// Remove it, or create it as a directory.
    Entry,
    /// Create it or write to it, with no x bit.
    Data,
    /// Put any file or link there.
    Anything,
}

impl Effect {
    pub(crate) const ALL: [Self; 5] =
        [Self::Owner, Self::Mode, Self::Entry, Self::Data, Self::Anything];
    /// Those that can make a file appear or vanish.
    pub(crate) const ON_EXISTENCE: [Self; 3] = [Self::Entry, Self::Data, Self::Anything];
    /// Those that can give a file other contents.
    pub(crate) const ON_CONTENTS: [Self; 2] = [Self::Data, Self::Anything];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// A resolved path, and all below it.
    Below(Vec<u8>),
    /// Wherever this user may write.
    WritableBy(Credentials),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Change {
    pub(crate) effect: Effect,
    pub(crate) scope: Scope,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FileChanges {
    all: Rc<Vec<Change>>,
    /// Whether a script has waited for something, such as for another container to fill a volume.
    pub(crate) waited: bool,
}

impl FileChanges {
    pub(crate) fn add(&mut self, effect: Effect, scope: Scope) {
        if self.all.iter().any(|known| known.effect == effect && covers(&known.scope, &scope)) {
            return;
        }
        let scope =
            if self.all.len() < MOST { scope } else { Scope::WritableBy(Credentials::unknown()) };
        let change = Change { effect, scope };
        if !self.all.contains(&change) {
            Rc::make_mut(&mut self.all).push(change);
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.waited |= other.waited;
        if !Rc::ptr_eq(&self.all, &other.all) {
            for change in other.all.iter() {
                self.add(change.effect, change.scope.clone());
            }
        }
    }

    /// The cost, in bytes, of adding one change.
    pub(crate) fn weight(&self) -> usize {
        let of_scope = |scope: &Scope| match scope {
            Scope::Below(path) => 2 + path.len() / 64,
            Scope::WritableBy(user) => 2 + user.identity.groups.len() / 16,
        };
        self.all.iter().map(|change| of_scope(&change.scope)).sum()
    }

    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    /// The scopes of the changes that have one of `effects`.
    pub(crate) fn scopes<'a>(&'a self, effects: &'a [Effect]) -> impl Iterator<Item = &'a Scope> {
        self.all
            .iter()
            .filter(|change| effects.contains(&change.effect))
            .map(|change| &change.scope)
    }

    /// Whether some command has named `real`, or a directory above it, for one of `effects`.
    pub(crate) fn name(&self, real: &[u8], effects: &[Effect]) -> bool {
        self.scopes(effects)
            .any(|scope| matches!(scope, Scope::Below(top) if path::within(real, top)))
    }

    /// Whether some command has named a path below `directory`.
    pub(crate) fn name_below(&self, directory: &[u8]) -> bool {
        self.scopes(&Effect::ON_EXISTENCE)
            .any(|scope| matches!(scope, Scope::Below(top) if path::within(top, directory)))
    }
}

fn covers(wide: &Scope, narrow: &Scope) -> bool {
    match (wide, narrow) {
        (Scope::Below(wide), Scope::Below(narrow)) => path::within(narrow, wide),
        _ => wide == narrow,
    }
}
