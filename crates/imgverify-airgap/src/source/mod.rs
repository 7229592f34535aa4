//! Archives as a source of the blobs that a node lacks.
//!
//! A file is offered when its name or the archive's documents say that it is wanted, and reading
//! stops once all is delivered. An archive is hashed only if that leaves something which it may hold.

pub(crate) mod damage;
mod index;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    io::{self, Read},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

use imgverify_engine::{
    Digest, Error, Result, Run,
    layer::Pass,
    report::text,
    run::error,
    run::parallel::lock,
    source::{Reply, Request, Wanted},
};

pub use self::damage::damage;
use self::index::{Candidate, Depth, Index};
use crate::{
    catalog::Catalog,
    contents::{Contents, DocumentReader},
    folder::{Inputs, Item, Role},
    input::{Place, Reading},
};

/// What earlier requests learned, for each input.
#[derive(Debug, Default)]
pub struct Indexes(Mutex<HashMap<usize, Index>>);

pub fn describe(inputs: &Inputs) -> String {
    text::some_of(&inputs.given, 3)
}

pub fn fetch(inputs: &Inputs, indexes: &Indexes, request: &Request<'_>) -> Result<()> {
    let run = imgverify_engine::source::run_of(request);
    let mut indexes = lock(&indexes.0);
    let offers = Offers::new(request.wanted().collect());
    for depth in [Depth::Listed, Depth::Hashed] {
        for (number, item) in inputs.items.iter().enumerate() {
            if offers.is_done() {
                return offers.into_result();
            }
            let index = current_index(&mut indexes, number, item);
            let search = BlobSearch { item, number, run, offers: &offers };
            let result = search.offer_all(index, depth);
            tolerate(result, item.role, index, run)?;
        }
    }
    let is_empty = |index: &Index| index.files.is_empty();
    let all_named = inputs.items.iter().all(|item| item.role == Role::Named);
    if !offers.is_done() && !indexes.is_empty() && all_named && indexes.values().all(is_empty) {
        let problem = "this holds no image; `imgverify airgap` says what it is";
        return Err(error::input(describe(inputs), problem));
    }
    let damage = (0..inputs.items.len()).filter_map(|number| indexes.get(&number)?.damage.as_ref());
    let damage = text::some_of(damage, 3);
    if !damage.is_empty() {
        for wanted in offers.open() {
            wanted.give_up(&damage);
        }
    }
    offers.into_result()
}

pub fn diff_ids(inputs: &Inputs, indexes: &Indexes, run: &Run) -> Result<Vec<Digest>> {
    let mut indexes = lock(&indexes.0);
    let mut diff_ids = Vec::new();
    for (number, item) in inputs.items.iter().enumerate() {
        let index = current_index(&mut indexes, number, item);
        if index.depth == Depth::Unread {
            let search = BlobSearch { item, number, run, offers: &Offers::new(Vec::new()) };
            tolerate(search.list(index, &|| false), item.role, index, run)?;
        }
        if index.depth == Depth::Listed && index.has_unexplained_file() {
            tolerate(hash(item, index, run), item.role, index, run)?;
        }
        diff_ids.extend(index.diff_ids());
    }
    Ok(diff_ids)
}

/// What is known of an input. It is forgotten if the input was replaced, as can be between two scans.
fn current_index<'a>(
    indexes: &'a mut HashMap<usize, Index>,
    number: usize,
    item: &Item,
) -> &'a mut Index {
    let (index, stamp) = (indexes.entry(number).or_default(), item.input.stamp());
    if index.stamp != stamp {
        *index = Index { stamp, ..Index::default() };
    }
    index
}

/// A file in a folder that cannot be read must not keep the others from being used.
fn tolerate(result: Result<()>, role: Role, index: &mut Index, run: &Run) -> Result<()> {
    run.proceed()?;
    match result {
        Err(error @ (Error::Read { .. } | Error::Limit { .. })) if role != Role::Named => {
            *index = Index { stamp: index.stamp.take(), depth: Depth::Hashed, ..Index::default() };
            index.damage = Some(error.to_string());
            Ok(())
        }
        other => other,
    }
}

fn hash(item: &Item, index: &mut Index, run: &Run) -> Result<()> {
    let mut contents = Contents::read(&item.input, run, false)?;
    Catalog::read(item, &mut contents, &[], true)?;
    index.correct(contents);
    Ok(())
}

/// A file of one input: the input's number, and the file's position in it.
type FileId = (usize, usize);

/// The blobs of one request, and what has been offered for them.
struct Offers<'a> {
    wanted: Vec<Wanted<'a>>,
    /// Positions in `wanted`, by digest and by diff ID.
    by_digest: HashMap<Digest, Vec<usize>>,
    tried: Mutex<HashSet<(FileId, usize)>>,
    /// The receiver's own error, which ends the run whatever the input.
    failure: Mutex<Option<Error>>,
}

impl<'a> Offers<'a> {
    fn new(wanted: Vec<Wanted<'a>>) -> Self {
        let mut by_digest: HashMap<Digest, Vec<usize>> = HashMap::new();
        for (position, wanted) in wanted.iter().enumerate() {
            for digest in [wanted.digest()].into_iter().chain(wanted.diff_id()) {
                by_digest.entry(digest).or_default().push(position);
            }
        }
        Self { wanted, by_digest, tried: Mutex::default(), failure: Mutex::default() }
    }

    fn open(&self) -> Vec<Wanted<'a>> {
        self.wanted.iter().copied().filter(|wanted| !wanted.is_delivered()).collect()
    }

    fn is_done(&self) -> bool {
        lock(&self.failure).is_some() || self.wanted.iter().all(Wanted::is_delivered)
    }

    fn into_result(self) -> Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    /// The position of an open blob that `file` claims to be, and was not yet offered for.
    fn untried(&self, id: FileId, file: &Candidate) -> Option<usize> {
        let positions = file.digests().filter_map(|digest| self.by_digest.get(&digest)).flatten();
        positions.copied().find(|position| {
            let wanted = &self.wanted[*position];
            let tried = lock(&self.tried).contains(&(id, *position));
            !tried && !wanted.is_delivered() && file.suits(wanted)
        })
    }

    fn offer_file(&self, id: FileId, file: &Candidate, size: u64, body: &mut dyn Read, name: &str) {
        if let Some(position) = self.untried(id, file) {
            lock(&self.tried).insert((id, position));
            self.offer(position, size, body, name);
        }
    }

    fn offer_document(&self, digest: Digest, bytes: &[u8], name: &str) {
        for position in self.by_digest.get(&digest).into_iter().flatten() {
            self.offer(*position, bytes.len() as u64, &mut { bytes }, name);
        }
    }

    fn offer(&self, position: usize, size: u64, body: &mut dyn Read, name: &str) {
        if lock(&self.failure).is_some() {
            return;
        }
        let wanted = &self.wanted[position];
        match wanted.offer(size, body) {
            Ok(Reply::Accepted) => {}
            Ok(Reply::Broken(error)) => {
                wanted.give_up(format!("the copy in {name} cannot be read: {error}"));
            }
            Ok(_) => wanted.give_up(format!("the copy in {name} is damaged")),
            Err(error) => *lock(&self.failure) = Some(error),
        }
    }
}

/// Looks for the blobs of one request in one input.
struct BlobSearch<'a> {
    item: &'a Item,
    number: usize,
    run: &'a Run,
    offers: &'a Offers<'a>,
}

impl BlobSearch<'_> {
    /// Offers all that can be found by looking as far as `depth`.
    fn offer_all(&self, index: &mut Index, depth: Depth) -> Result<()> {
        let offers = self.offers;
        if index.depth == Depth::Unread {
            self.list(index, &|| offers.is_done())?;
        }
        if depth == Depth::Hashed {
            if index.depth != Depth::Listed || !index.may_hide(&offers.open()) {
                return Ok(());
            }
            hash(self.item, index, self.run)?;
        }
        let name = self.item.input.name();
        for (digest, bytes) in &index.documents {
            offers.offer_document(*digest, bytes, &name);
        }
        // A file can be offered only once in a pass, and can be wanted under two digests.
        while !offers.is_done()
            && let Some(last) = self.last_untried(index)
        {
            let tried = lock(&offers.tried).len();
            self.offer_files(index, last)?;
            if lock(&offers.tried).len() == tried {
                break;
            }
        }
        Ok(())
    }

    fn last_untried(&self, index: &Index) -> Option<usize> {
        let mut files = index.files.iter().rev();
        files.find_map(|(position, file)| {
            self.offers.untried((self.number, *position), file).map(|_| *position)
        })
    }

    /// The first pass: reads headers and documents, and offers the files whose names are wanted.
    fn list(&self, index: &mut Index, is_done: &(dyn Fn() -> bool + Sync)) -> Result<()> {
        self.item.input.make_rereadable(self.run)?;
        let name = self.item.input.name();
        let reader = DocumentReader::new(&name);
        let documents = Mutex::new(HashMap::new());
        let visit = |place: Place<'_>, pass: Pass<'_>, body: &mut dyn Read| {
            let start = match reader.read_start(place.name, body, pass.size)? {
                Ok(start) => start,
                Err(error) => return Ok(Err(error)),
            };
            let file = if start.is_document {
                let digest = Digest::of(&start.bytes);
                self.offers.offer_document(digest, &start.bytes, &name);
                lock(&documents).insert(digest, Arc::from(start.bytes));
                Candidate::document(place.name, pass.size, digest)
            } else {
                let file = Candidate::named(place.name, pass.size);
                let (id, mut body) = ((self.number, place.position), start.bytes.chain(body));
                self.offers.offer_file(id, &file, pass.size, &mut body, &name);
                file
            };
            count_progress(&pass);
            Ok(Ok(file))
        };
        let reading = Reading { is_done, ..Reading::new(self.run, &visit) };
        let (envelope, members) = self.item.input.read(&reading)?;
        if is_done() {
            return Ok(());
        }
        if !members.is_empty() && !envelope.is_harmless() {
            index.damage = Some(crate::findings::where_it_breaks(&envelope, &name));
        }
        for (position, member) in members.into_iter().enumerate() {
            index.files.extend(member.into_file().map(|file| (position, file)));
        }
        index.documents = std::mem::take(&mut lock(&documents));
        index.read_claims();
        Ok(())
    }

    /// A further pass, as far as the member at the position `last`.
    fn offer_files(&self, index: &Index, last: usize) -> Result<()> {
        let name = self.item.input.name();
        let passed = AtomicBool::new(false);
        let visit = |place: Place<'_>, pass: Pass<'_>, body: &mut dyn Read| {
            passed.fetch_or(place.position >= last, Ordering::Relaxed);
            if let Some(file) = index.files.get(&place.position) {
                let id = (self.number, place.position);
                self.offers.offer_file(id, file, pass.size, body, &name);
            }
            count_progress(&pass);
            Ok(io::Result::Ok(()))
        };
        let is_done = || passed.load(Ordering::Relaxed) || self.offers.is_done();
        self.item.input.read(&Reading { is_done: &is_done, ..Reading::new(self.run, &visit) })?;
        Ok(())
    }
}

/// A file counts as read whether or not it was wanted, since the input planned for all of them.
fn count_progress(pass: &Pass<'_>) {
    if pass.metered {
        pass.run.advance(pass.size);
    }
}
