//! The progress bar on a terminal.

use std::io::{self, IsTerminal};

use imgverify::Options;
use indicatif::{ProgressBar, ProgressStyle};

use crate::output::Output;

const WITH_TOTAL: &str =
    "{wide_bar} {binary_bytes} of {binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";
const WITHOUT_TOTAL: &str = "{spinner} {binary_bytes}, {binary_bytes_per_sec}";

/// Clears its line when it is dropped, so that the report starts on a clean one.
pub struct Bar(ProgressBar);

impl Bar {
    /// Runs `work` with options that drive a bar, if a person is watching.
    pub fn show<T>(output: &Output, options: Options, work: impl FnOnce(&Options) -> T) -> T {
        Self::unless(output.quiet || !io::stdout().is_terminal(), options, work)
    }

    /// The same, wherever standard output goes.
    pub fn unless<T>(is_hidden: bool, options: Options, work: impl FnOnce(&Options) -> T) -> T {
        if is_hidden || !io::stderr().is_terminal() {
            return work(&options);
        }
        let style = |template| {
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
        };
        let bar = Self(ProgressBar::no_length().with_style(style(WITHOUT_TOTAL)));
        let handle = bar.0.clone();
        work(&options.on_progress(move |progress| {
            if let Some(total) = progress.total.filter(|total| handle.length() != Some(*total)) {
                handle.set_style(style(WITH_TOTAL));
                handle.set_length(total);
            }
            handle.set_position(progress.done);
        }))
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
