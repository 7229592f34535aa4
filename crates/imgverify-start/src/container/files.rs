//! The files of one check. Each question to an image or a volume is charged for, asked once, and kept.

use std::{cell::RefCell, collections::HashMap, hash::BuildHasher, sync::Arc};

use imgverify_engine::{
    layer::program::{Program, busybox::Applets},
    rootfs::view::{Stat, Unreadable, View},
};

use crate::budget::Meter;

/// The steps for reading the tables of a program, besides their size.
const PROGRAM_STEPS: usize = 4;
/// The steps for a search of a whole program, or of a whole image.
const SEARCH_STEPS: usize = 100;
/// A byte that is only copied or compared counts this many times less than one that is worked on.
pub(crate) const COPIED: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Question {
    Stat,
    Program,
    Text,
    Applets,
    List,
    Size,
    ChangedAt,
    Find,
    DeletedBy,
}

/// A question about a path, and the hash of its answer.
pub(crate) type Asked = (Question, Vec<u8>, u64);

type Answers<T> = RefCell<HashMap<Vec<u8>, T>>;

pub(crate) struct Files<'a> {
    view: &'a dyn View,
    meter: &'a Meter<'a>,
    stats: Answers<Result<Option<Stat>, Unreadable>>,
    programs: Answers<Result<Arc<Program>, Unreadable>>,
    texts: Answers<Result<Arc<[u8]>, Unreadable>>,
    applets: Answers<Result<Option<Applets>, Unreadable>>,
    lists: Answers<Option<Vec<Vec<u8>>>>,
    sizes: Answers<Option<u64>>,
    times: Answers<Option<i128>>,
    found: Answers<Option<Vec<u8>>>,
    deletions: Answers<Option<usize>>,
    /// In order.
    asked: RefCell<Vec<(Question, Vec<u8>)>>,
}

impl<'a> Files<'a> {
    pub(crate) fn new(view: &'a dyn View, meter: &'a Meter<'a>) -> Self {
        Self {
            view,
            meter,
            stats: Answers::default(),
            programs: Answers::default(),
            texts: Answers::default(),
            applets: Answers::default(),
            lists: Answers::default(),
            sizes: Answers::default(),
            times: Answers::default(),
            found: Answers::default(),
            deletions: Answers::default(),
            asked: RefCell::default(),
        }
    }

    /// All that has been asked, in order.
    pub(crate) fn asked(&self) -> Vec<Asked> {
        let with_answer = |(question, path): (Question, Vec<u8>)| {
            let answer = self.hash_of_answer(question, &path);
            (question, path, answer)
        };
        self.asked.take().into_iter().map(with_answer).collect()
    }

    /// Whether these files give the same answers.
    pub(crate) fn agree_with(&self, asked: &[Asked]) -> bool {
        asked.iter().all(|(question, path, answer)| {
            !self.meter.is_spent() && self.hash_of_answer(*question, path) == *answer
        })
    }

    fn hash_of_answer(&self, question: Question, path: &[u8]) -> u64 {
        let hasher = &self.meter.budget.hasher;
        let why = |unreadable: Unreadable| format!("{unreadable:?}");
        match question {
            Question::Stat => {
                let fields = |stat: Stat| (stat.kind as u8, stat.meta, stat.link);
                hasher.hash_one(self.stat_once(path).map(|stat| stat.map(fields)).map_err(why))
            }
            Question::Program => hasher.hash_one(self.program_once(path).map_err(why)),
            Question::Text => {
                hasher.hash_one(self.text_once(path).map(|text| blake3::hash(&text)).map_err(why))
            }
            Question::Applets => hasher.hash_one(self.applets(path).map_err(why)),
            Question::List => hasher.hash_one(self.list(path)),
            Question::Size => hasher.hash_one(self.size(path)),
            Question::ChangedAt => hasher.hash_one(self.changed_at(path)),
            Question::Find => hasher.hash_one(self.find(path)),
            Question::DeletedBy => hasher.hash_one(self.deleted_by(path)),
        }
    }

    /// The answer that is kept, or else the one that `ask` gives.
    fn once<T: Clone>(
        &self,
        question: Question,
        answers: &Answers<T>,
        path: &[u8],
        ask: impl FnOnce() -> T,
    ) -> T {
        if let Some(answer) = answers.borrow().get(path) {
            return answer.clone();
        }
        self.meter.spend_bytes(128 + 2 * path.len());
        let answer = ask();
        answers.borrow_mut().insert(path.into(), answer.clone());
        self.asked.borrow_mut().push((question, path.into()));
        answer
    }

    fn stat_once(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        self.once(Question::Stat, &self.stats, path, || self.view.stat(path))
    }

    fn program_once(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable> {
        self.once(Question::Program, &self.programs, path, || {
            let program = self.view.program(path)?;
            let symbols = program.elf.as_ref().and_then(|elf| elf.symbols.as_ref());
            self.meter.spend(PROGRAM_STEPS);
            self.meter.spend_bytes(
                (names_in(&program) + symbols.map_or(0, |symbols| symbols.weight())) / COPIED,
            );
            Ok(program)
        })
    }

    fn text_once(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        self.once(Question::Text, &self.texts, path, || {
            let text = self.view.text(path)?;
            self.meter.read.set(self.meter.read.get() + text.len());
            self.meter.spend_bytes(text.len() / COPIED);
            Ok(text)
        })
    }

    /// Charges for the use of an answer.
    fn charge(&self, bytes: usize) -> Result<(), Unreadable> {
        if self.meter.spend_bytes(bytes) {
            Ok(())
        } else {
            Err(Unreadable::new("the budget is spent"))
        }
    }
}

/// The cost, in bytes, of going through the libraries and versions that `program` names.
fn names_in(program: &Program) -> usize {
    let Some(elf) = &program.elf else { return 0 };
    let versions = elf.versions_needed.iter().flat_map(|(library, version)| [library, version]);
    let paths = [&elf.soname, &elf.rpath, &elf.runpath].into_iter().flatten();
    let names = elf.needed.iter().chain(&elf.versions_defined).chain(versions).chain(paths);
    names.map(|name| 16 + name.len() / 4).sum()
}

impl View for Files<'_> {
    fn stat(&self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        self.charge(48 + path.len())?;
        let stat = self.stat_once(path)?;
        if let Some(stat) = &stat {
            let xattrs = stat.meta.xattrs.iter().map(|(name, value)| 16 + name.len() + value.len());
            self.charge(8 * stat.link.len() + xattrs.sum::<usize>())?;
        }
        Ok(stat)
    }

    fn program(&self, path: &[u8]) -> Result<Arc<Program>, Unreadable> {
        self.charge(path.len())?;
        let program = self.program_once(path)?;
        self.charge(names_in(&program))?;
        Ok(program)
    }

    fn text(&self, path: &[u8]) -> Result<Arc<[u8]>, Unreadable> {
        self.charge(path.len())?;
        self.text_once(path)
    }

    fn applets(&self, path: &[u8]) -> Result<Option<Applets>, Unreadable> {
        self.once(Question::Applets, &self.applets, path, || {
            self.meter.spend(SEARCH_STEPS);
            self.view.applets(path)
        })
    }

    fn list(&self, directory: &[u8]) -> Option<Vec<Vec<u8>>> {
        let names =
            self.once(Question::List, &self.lists, directory, || self.view.list(directory))?;
        self.meter.spend_bytes(names.iter().map(|name| 64 + name.len()).sum());
        Some(names)
    }

    fn size(&self, path: &[u8]) -> Option<u64> {
        self.once(Question::Size, &self.sizes, path, || self.view.size(path))
    }

    fn changed_at(&self, path: &[u8]) -> Option<i128> {
        self.once(Question::ChangedAt, &self.times, path, || self.view.changed_at(path))
    }

    fn find(&self, name: &[u8]) -> Option<Vec<u8>> {
        self.once(Question::Find, &self.found, name, || {
            self.meter.spend(SEARCH_STEPS);
            self.view.find(name)
        })
    }

    fn deleted_by(&self, path: &[u8]) -> Option<usize> {
        self.once(Question::DeletedBy, &self.deletions, path, || self.view.deleted_by(path))
    }
}
