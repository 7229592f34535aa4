//! Writes the files that are made from the code: man pages, and two pages of docs/.

use std::path::Path;

use clap::CommandFactory;

use crate::{
    Failure,
    args::{Cli, Generated},
    output,
};

pub fn run(what: Generated, folder: &Path) -> Result<(), Failure> {
    let failed = |source| Failure::Write { path: folder.into(), source };
    std::fs::create_dir_all(folder).map_err(failed)?;
    match what {
        Generated::Man => clap_mangen::generate_to(Cli::command(), folder).map_err(failed),
        Generated::Docs => {
            output::replace(&folder.join("findings.md"), &imgverify::codes_markdown())?;
            output::replace(&folder.join("report.schema.json"), &imgverify::json_schema())
        }
    }
}
