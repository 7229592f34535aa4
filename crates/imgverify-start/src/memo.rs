//! The outcomes of costly checks, so that none is worked out twice.
//!
//! An outcome holds for another container if that has the same command, user and mounts, the same
//! values in the variables that were read, and files that give the same answers. So replicas share
//! one, although each has its own `HOSTNAME` and its own snapshot.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, Hash, Hasher},
    mem,
    sync::{Arc, Mutex},
};

use imgverify_engine::run::parallel::lock;

use crate::{
    Outcome,
    budget::Meter,
    container::files::{Asked, COPIED, Files},
    follow::interpreters,
    kernel::{machine::Machine, sizes::Oversize},
    workload::{Workload, text::Text, volume::Source},
};

/// A check of fewer steps is not worth keeping.
const WORTH_KEEPING: usize = 200;
/// How many outcomes are kept for one command. A new one replaces the oldest.
const VARIANTS: usize = 16;
/// The variables that the check reads although no script names them.
const ALWAYS_READ: &str = "BASH_ENV CDPATH EUID HOME IFS LD_BIND_NOW LD_LIBRARY_PATH LD_PRELOAD OPTIND PATH PWD TMPDIR UID";

#[derive(Default)]
pub(crate) struct Memo(Mutex<HashMap<u64, Vec<Arc<Entry>>>>);

struct Entry {
    /// The names of the variables that were read, and the hash of their values.
    variables: BTreeSet<String>,
    values: u64,
    /// What the image and each volume were asked.
    asked: Vec<Vec<Asked>>,
    /// The limit that the check had, if it ran out.
    ran_out_at: Option<usize>,
    outcome: Outcome,
}

/// One check, as far as it decides the outcome.
pub(crate) struct Inputs<'a> {
    pub(crate) workload: &'a Workload,
    pub(crate) machine: &'a Machine,
    /// What the kernel would refuse of the command and all its variables.
    pub(crate) oversize: Option<&'a Oversize>,
    /// The image, and then each mount.
    pub(crate) files: &'a [Files<'a>],
    pub(crate) meter: &'a Meter<'a>,
}

impl Inputs<'_> {
    /// The hash of all but the files and the variables' values.
    pub(crate) fn key(&self) -> u64 {
        let Workload {
            arguments,
            environment,
            working_dir,
            user,
            effective,
            bounding,
            ambient,
            no_new_privileges,
            highest_id,
            mounts,
            image_volumes,
            read_only_root,
            probes,
            runtime,
            asks_for_change_time,
        } = self.workload;
        let state = &mut self.meter.budget.hasher.build_hasher();
        (arguments, working_dir, user, no_new_privileges, highest_id, runtime).hash(state);
        ([effective.0, bounding.0, ambient.0], asks_for_change_time, probes, mounts.len())
            .hash(state);
        for mount in mounts {
            let is_shared = matches!(&mount.source, Source::Known(volume) if volume.shared);
            (&mount.destination, mount.read_only, mount.no_exec, mount.purpose as u8).hash(state);
            (mem::discriminant(&mount.source), is_shared).hash(state);
        }
        environment.hash_names(state);
        (self.oversize, image_volumes, read_only_root).hash(state);
        format!("{:?}", self.machine).hash(state);
        state.finish()
    }

    fn hash_of_values(&self, variables: &BTreeSet<String>) -> u64 {
        let names = variables
            .iter()
            .map(String::as_str)
            .chain(ALWAYS_READ.split(' '))
            .chain(interpreters::VARIABLES);
        let values: Vec<_> = names.map(|name| self.workload.environment.get(name)).collect();
        let bytes: usize = values.iter().flatten().map(Text::weight).sum();
        self.meter.spend_bytes(8 * values.len() + bytes / COPIED);
        self.meter.budget.hasher.hash_one(values)
    }

    fn suit(&self, entry: &Entry) -> bool {
        entry.ran_out_at.is_none_or(|limit| self.meter.limit <= limit)
            && self.hash_of_values(&entry.variables) == entry.values
            && self.files.iter().zip(&entry.asked).all(|(files, asked)| files.agree_with(asked))
    }
}

impl Memo {
    pub(crate) fn recall(&self, key: u64, inputs: &Inputs<'_>) -> Option<Outcome> {
        let entries = lock(&self.0).get(&key)?.clone();
        let entry = entries.iter().rev().find(|entry| inputs.suit(entry))?;
        Some(entry.outcome.clone())
    }

    pub(crate) fn keep(
        &self,
        key: u64,
        inputs: &Inputs<'_>,
        variables: BTreeSet<String>,
        outcome: &Outcome,
    ) {
        if inputs.meter.spent() < WORTH_KEEPING {
            return;
        }
        let entry = Entry {
            ran_out_at: outcome.ran_out.then_some(inputs.meter.limit),
            values: inputs.hash_of_values(&variables),
            variables,
            asked: inputs.files.iter().map(Files::asked).collect(),
            outcome: outcome.clone(),
        };
        let mut entries = lock(&self.0);
        let variants = entries.entry(key).or_default();
        if variants.len() == VARIANTS {
            variants.remove(0);
        }
        variants.push(entry.into());
    }
}
