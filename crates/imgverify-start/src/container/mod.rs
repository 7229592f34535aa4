//! The inside of a container that is about to start: its mounts, the current process, and what
//! that process gets when it opens a path.

pub(crate) mod changes;
pub(crate) mod files;
pub(crate) mod process;
mod refusal;
pub(crate) mod writes;

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use imgverify_engine::{
    fs::path,
    layer::{
        Wanted,
        meta::{IMPLICIT_DIRECTORY, Kind},
        program::{Program, busybox::Applets},
    },
    report::{End, Origin, Reach},
    rootfs::view::{self, Stat, Stop, Unreadable, View, Walker},
};

use self::{
    changes::{Effect, FileChanges, Scope},
    files::{COPIED, Files},
    process::Process,
};
use crate::{
    Problem,
    budget::Meter,
    failure::{Failed, Failure, Halt, Step},
    kernel::{
        access::{Credentials, EXECUTE},
        machine::Machine,
        sizes::Oversize,
    },
    memo::Inputs,
    shell::syntax::Parsed,
    workload::{
        Occasion, Workload,
        text::Text,
        volume::{Mount, Source},
    },
};

/// A search of the whole image is slow, and only words a hint.
const SEARCHES_OF_THE_IMAGE: usize = 8;

pub(crate) struct Container<'a> {
    pub(crate) view: &'a dyn View,
    /// The files of each of the workload's mounts.
    pub(crate) volumes: &'a [Files<'a>],
    pub(crate) workload: &'a Workload,
    pub(crate) machine: &'a Machine,
    /// What the kernel would refuse of the workload's own arguments and variables.
    pub(crate) oversize: Option<&'a Oversize>,
    /// The process that opens paths.
    pub(crate) process: Process,
    /// What the next program reads from a pipe.
    pub(crate) input: Text,
    /// The working directory, which runc creates if it is absent.
    pub(crate) working_dir: Vec<u8>,
    /// The mounts with their resolved mount points, in order.
    pub(crate) mounts: Vec<(Vec<u8>, &'a Mount)>,
    /// Whether the last walk led into a volume whose contents are not known.
    in_unknown_volume: bool,
    /// Every path that was looked at, in order.
    pub(crate) touched: Vec<Vec<u8>>,
    /// The steps from the command to where the check is now.
    pub(crate) call_chain: Vec<Step>,
    pub(crate) budget: &'a Meter<'a>,
    /// The variables whose values a script has used.
    pub(crate) variables_read: RefCell<BTreeSet<String>>,
    pub(crate) parsed: Parsed,
    /// The programs whose libraries have been found, with the user and the loader's variables.
    pub(crate) linked: HashSet<(Vec<u8>, u32, String)>,
    /// The built-in folders of each glibc loader that has been read.
    pub(crate) loader_folders: HashMap<Vec<u8>, Vec<Vec<u8>>>,
    /// The subfolders for certain CPUs that each folder has, by how many kinds were looked for.
    pub(crate) variant_folders: HashMap<(Vec<u8>, usize), Vec<Vec<u8>>>,
    found_anywhere: RefCell<HashMap<Vec<u8>, Option<Vec<u8>>>>,
    /// What another pass over a layer would give.
    pub(crate) wanted: Wanted,
    /// Why the container's first program could not be checked.
    pub(crate) unreadable: Option<Unreadable>,
    /// Warnings that do not end the check.
    pub(crate) warnings: Vec<Problem>,
}

/// A file's resolved path and its metadata, or why a process cannot have it.
pub(crate) type Opened = Result<(Vec<u8>, Stat), Refusal>;

/// Why a process cannot open a path.
#[derive(Clone, Debug)]
pub(crate) enum Refusal {
    Unresolved(Stop),
    NotAFile(Vec<u8>, Kind),
    Forbidden(Vec<u8>, Stat),
    NoExec(Vec<u8>),
    /// It cannot be told what is there.
    Undecided(End),
}

impl Refusal {
    pub(crate) fn is_absence(&self) -> bool {
        matches!(self, Self::Unresolved(Stop::Absent(_) | Stop::NotADirectory(_) | Stop::Loop(_)))
    }

    /// Go's text for the error number.
    pub(crate) fn errno(&self) -> &'static str {
        match self {
            Self::Unresolved(Stop::NotADirectory(_)) => "not a directory",
            Self::Unresolved(Stop::Loop(_)) => "too many levels of symbolic links",
            Self::Unresolved(Stop::Absent(_)) => "no such file or directory",
            _ => "permission denied",
        }
    }
}

fn directory() -> Stat {
    Stat { kind: Kind::Directory, meta: IMPLICIT_DIRECTORY.clone(), link: Vec::new() }
}

impl Walker for Container<'_> {
    fn stat(&mut self, path: &[u8]) -> Result<Option<Stat>, Unreadable> {
        let groups = self.process.credentials.identity.groups.len();
        if !self.budget.spend_bytes(16 + path.len() / 4 + groups / COPIED) {
            return Err(Unreadable::new("the budget is spent"));
        }
        self.touched.push(path.to_vec());
        match self.look(path) {
            Ok(found) => Ok(found),
            Err(Halt::Unreadable(unreadable)) => Err(unreadable),
            Err(_) => {
                self.in_unknown_volume = true;
                Ok(None)
            }
        }
    }

    fn may_search(&self, directory: &Stat) -> bool {
        self.process.credentials.may(EXECUTE, directory)
    }
}

impl<'a> Container<'a> {
    /// The container with nothing mounted, as runc sees it with all its rights.
    pub(crate) fn new(inputs: &Inputs<'a>) -> Self {
        let Inputs { workload, machine, oversize, files, meter } = *inputs;
        let process = Process {
            environment: workload.environment.clone(),
            credentials: Credentials::unknown(),
            cwd: Some(Vec::new()),
            changes: FileChanges::default(),
        };
        Self {
            view: &files[0],
            volumes: &files[1..],
            workload,
            machine,
            oversize,
            process,
            input: Text::Any,
            working_dir: Vec::new(),
            mounts: Vec::new(),
            in_unknown_volume: false,
            touched: Vec::new(),
            call_chain: Vec::new(),
            budget: meter,
            variables_read: RefCell::default(),
            parsed: Parsed::default(),
            linked: HashSet::new(),
            loader_folders: HashMap::new(),
            variant_folders: HashMap::new(),
            found_anywhere: RefCell::default(),
            wanted: Wanted::default(),
            unreadable: None,
            warnings: Vec::new(),
        }
    }

    /// The mount that holds the resolved path `real`, and the rooted path inside it.
    pub(crate) fn mount_at<'p>(&self, real: &'p [u8]) -> Option<(&'a Mount, &'p [u8])> {
        let (point, mount) = &self.mounts[self.index_of_mount(real)?];
        Some((mount, &real[point.len()..]))
    }

    fn index_of_mount(&self, real: &[u8]) -> Option<usize> {
        self.budget.spend_bytes(self.mounts.len() * (1 + real.len() / 64));
        self.mounts.iter().rposition(|(point, _)| path::within(real, point))
    }

    /// Asks the image or the volume that holds `real`.
    fn ask<T>(
        &self,
        real: &[u8],
        ask: impl FnOnce(&dyn View, &[u8]) -> Result<T, Unreadable>,
    ) -> Result<T, Halt> {
        let Some(index) = self.index_of_mount(real) else { return Ok(ask(self.view, real)?) };
        match &self.mounts[index] {
            (point, Mount { source: Source::Known(_), .. }) => {
                ask(&self.volumes[index], &real[point.len()..])
                    .map_err(|_| Halt::Undecided(End::Volume))
            }
            _ => Err(Halt::Undecided(End::Volume)),
        }
    }

    /// What is at the resolved path `real`, with no link followed.
    pub(crate) fn look(&self, real: &[u8]) -> Result<Option<Stat>, Halt> {
        let above_a_mount =
            || self.mounts.iter().any(|(point, _)| point != real && path::within(point, real));
        // runc creates the working directory and the way to each mount point.
        match self.ask(real, |view, path| view.stat(path)) {
            Ok(None) if path::within(&self.working_dir, real) || above_a_mount() => {
                Ok(Some(directory()))
            }
            Err(Halt::Undecided(_)) if above_a_mount() => Ok(Some(directory())),
            found => found,
        }
    }

    pub(crate) fn program(&self, real: &[u8]) -> Result<Arc<Program>, Halt> {
        self.ask(real, |view, path| view.program(path))
    }

    pub(crate) fn text(&self, real: &[u8]) -> Result<Arc<[u8]>, Halt> {
        self.ask(real, |view, path| view.text(path))
    }

    pub(crate) fn applets(&self, real: &[u8]) -> Option<Applets> {
        self.ask(real, |view, path| view.applets(path)).ok()?
    }

    pub(crate) fn list(&self, real: &[u8]) -> Option<Vec<Vec<u8>>> {
        self.ask(real, |view, path| Ok(view.list(path))).ok()?
    }

    pub(crate) fn size(&self, real: &[u8]) -> Option<u64> {
        self.ask(real, |view, path| Ok(view.size(path))).ok()?
    }

    /// When the last of the paths that were touched from `mark` on changed on disk.
    pub(crate) fn last_change(&self, mark: usize) -> Option<i128> {
        let paths: HashSet<&Vec<u8>> = self.touched[mark..].iter().collect();
        let changed_at =
            |real: &Vec<u8>| self.ask(real, |view, path| Ok(view.changed_at(path))).ok()?;
        paths.into_iter().filter_map(changed_at).max()
    }

    /// Some path in the image whose last name is `name`.
    pub(crate) fn find_anywhere(&self, name: &[u8]) -> Option<Vec<u8>> {
        let mut found = self.found_anywhere.borrow_mut();
        if !found.contains_key(name) && found.len() < SEARCHES_OF_THE_IMAGE {
            found.insert(name.to_vec(), self.view.find(name));
        }
        found.get(name)?.clone()
    }

    /// The directory from which a walk along `path` starts.
    fn start_of(&self, path: &[u8]) -> Option<Vec<u8>> {
        if path.starts_with(b"/") { Some(Vec::new()) } else { self.process.cwd.clone() }
    }

    /// `path` as a rooted path, with no link followed.
    pub(crate) fn rooted(&self, path: &[u8]) -> Option<Vec<u8>> {
        Some(path::rooted(&path::join(&self.start_of(path)?, path)))
    }

    pub(crate) fn resolve(&mut self, path: &[u8]) -> Result<Opened, Halt> {
        self.budget.charge(32 + 4 * path.len())?;
        let Some(start) = self.start_of(path) else {
            return Ok(Err(Refusal::Undecided(End::Undecided)));
        };
        self.in_unknown_volume = false;
        match view::resolve(self, &start, path) {
            _ if self.budget.is_spent() => Err(Halt::Undecided(End::Limit)),
            Err(Stop::Unreadable(unreadable)) => Err(unreadable.into()),
            _ if self.in_unknown_volume => Ok(Err(Refusal::Undecided(End::Volume))),
            resolved => Ok(resolved.map_err(Refusal::Unresolved)),
        }
    }

    /// Follows the links in `path` as far as it exists, and gives the rooted path of the rest.
    pub(crate) fn resolve_partly(&mut self, path: &[u8]) -> Option<Vec<u8>> {
        self.budget.spend_bytes(path.len());
        let mut here = self.start_of(path)?;
        for name in path::names(path) {
            if !self.budget.spend_bytes(32 + name.len() + here.len()) {
                return None;
            }
            here = match view::resolve(self, &here.clone(), name) {
                Ok((real, _)) => real,
                Err(Stop::Absent(at)) if at != here => self.end_of_links(&here, name, at),
                Err(_) => path::rooted(&path::join(&here, name)),
            };
        }
        Some(here)
    }

    /// Where `name` in `directory` leads, given that the walk found nothing `at` some point.
    fn end_of_links(&self, directory: &[u8], name: &[u8], at: Vec<u8>) -> Vec<u8> {
        let Ok(Some(link)) = self.look(&path::join(directory, name)) else { return at };
        let start = if link.link.starts_with(b"/") { b"" } else { directory };
        let target = path::rooted(&path::join(start, &link.link));
        if path::within(&target, &at) { target } else { at }
    }

    /// Opens a regular file for `access`.
    pub(crate) fn open(&mut self, path: &[u8], access: u32) -> Result<Opened, Halt> {
        let (real, stat) = match self.resolve(path)? {
            Ok(found) => found,
            Err(refusal) => return Ok(Err(refusal)),
        };
        Ok(if stat.kind != Kind::File {
            Err(Refusal::NotAFile(real, stat.kind))
        } else if access == EXECUTE && self.mount_at(&real).is_some_and(|(mount, _)| mount.no_exec)
        {
            Err(Refusal::NoExec(real))
        } else if !self.process.credentials.may(access, &stat) {
            Err(Refusal::Forbidden(real, stat))
        } else {
            Ok((real, stat))
        })
    }

    /// Whether `path` leads to a regular file of the image, for someone who may go anywhere.
    pub(crate) fn exists(&self, path: &[u8]) -> bool {
        let Some(start) = self.start_of(path) else { return false };
        view::resolve(&mut { self.view }, &start, path)
            .is_ok_and(|(_, stat)| stat.kind == Kind::File)
    }

    /// Whether `path` names a file, although it was met with `refusal`.
    pub(crate) fn is_there(&self, path: &[u8], refusal: &Refusal) -> bool {
        matches!(refusal, Refusal::NotAFile(..) | Refusal::Forbidden(..) | Refusal::NoExec(_))
            || self.exists(path)
    }

    /// Whether earlier commands may have had one of `effects` on what was touched from `mark` on.
    pub(crate) fn may_have_changed(&mut self, mark: usize, effects: &[Effect]) -> bool {
        let changes = &self.process.changes;
        let scopes: Vec<&Scope> = changes.scopes(effects).collect();
        if scopes.is_empty() && !changes.waited {
            return false;
        }
        // That hook runs at the same time as the command.
        if changes.waited
            && self.workload.probes.iter().any(|probe| probe.occasion == Occasion::PostStart)
        {
            return true;
        }
        let paths: HashSet<&Vec<u8>> = self.touched[mark..].iter().collect();
        if !self
            .budget
            .spend_bytes(paths.len() * changes.weight() + 8 * (self.touched.len() - mark))
        {
            return true;
        }
        for real in paths {
            if let Some((mount, _)) = self.mount_at(real) {
                if changes.waited && matches!(&mount.source, Source::Known(volume) if volume.shared)
                {
                    return true;
                }
                if mount.read_only {
                    continue;
                }
            }
            let stat = self.look(real).ok().flatten();
            let reaches = |scope: &&Scope| match (scope, &stat) {
                (Scope::Below(top), Some(_)) => path::within(real, top),
                (Scope::Below(top), None) => path::within(real, top) || path::within(top, real),
                (Scope::WritableBy(user), Some(stat)) => user.may_change(stat),
                (Scope::WritableBy(_), None) => false,
            };
            if scopes.iter().any(reaches) {
                return true;
            }
        }
        false
    }

    pub(crate) fn step(&mut self, step: Step) {
        if self.call_chain.last() != Some(&step) {
            self.call_chain.push(step);
        }
    }

    /// Ends the check with `problem`, at the end of the current call chain.
    pub(crate) fn fail(&self, failure: Failure, mut problem: Problem) -> Halt {
        let in_volume = |path: &[u8]| path.starts_with(b"/") && self.mount_at(path).is_some();
        let leads_into_volume = |step: &Step| matches!(step, Step::Program(path) | Step::Line(path, _) if in_volume(path));
        if in_volume(&failure.subject) || self.call_chain.iter().any(leads_into_volume) {
            problem.origin = Some(Origin::Workload);
        }
        problem.call_chain = self.call_chain.clone();
        self.budget.spend_bytes(
            512 + self.call_chain.iter().map(|step| 64 + step.name().len()).sum::<usize>(),
        );
        Halt::Fails(Box::new(Failed { failure, problem, certain: true }))
    }

    /// The current line of the innermost script, or else the last program in the call chain.
    pub(crate) fn reach(&self, end: End) -> Reach {
        let mut reach = Reach::new(end);
        for step in &self.call_chain {
            self.budget.spend_bytes(16 + step.name().len() / 4);
            match step {
                Step::Line(script, line) => {
                    (reach.path, reach.line) = (Some(path::show(script)), Some(*line))
                }
                Step::Program(program) if reach.line.is_none() => {
                    reach.path = Some(path::show(program))
                }
                _ => {}
            }
        }
        reach
    }

    /// Why the check ends at a `halt` that is no failure. Notes what another pass would give.
    pub(crate) fn end_for(&mut self, halt: &Halt) -> End {
        match halt {
            Halt::Fails(_) => End::Failure,
            Halt::Undecided(end) => *end,
            Halt::Unreadable(unreadable) => {
                if let Some(request) = &unreadable.request {
                    self.wanted.add(request);
                }
                End::Unread
            }
        }
    }
}
