//! The wording of a run's notes on itself.

use crate::{Code, Run, Severity, report::Draft};

impl Run {
    /// What kept this run from using the cache or the disk as it was asked to.
    pub(crate) fn notes(&self) -> Vec<Draft> {
        let note = |message| Draft::new(Code::Unverified, message).severity(Severity::Note);
        let mut notes = Vec::new();
        if let Some(cache) = self.cache()
            && let Some(error) = cache.failure()
        {
            let draft =
                note("the cache was not brought up to date, so later scans gain less from it");
            notes.push(
                draft.cause(error.to_string()).location(cache.path().display()).fix(
                    "mend that and run one full scan, choose another folder with --cache, or use none with --no-cache",
                ),
            );
        }
        if self.reading().direct_was_refused() {
            notes.push(note(
                "a filesystem refused direct reads, so pages that programs have mapped were read from memory",
            ));
        }
        notes
    }
}
