//! The tests of the program and the library, as one binary so that they link once.
//!
//! Those that need root, containerd or other programs are ignored by a plain `cargo test`.
//! `scripts/test` installs what they need and runs them all.

mod airgap;
mod fleet;
mod library;
mod node;
mod registry;
mod repair;
mod start;

use std::{ffi::OsStr, process::Command};

use testkit::Ran;

fn imgverify() -> Command {
    let mut command = Command::new(testkit::node::program());
    testkit::run::isolate(&mut command);
    command
}

/// `imgverify airgap --format json PATH OPTIONS`.
fn airgap(path: impl AsRef<OsStr>, options: &[&str]) -> Ran {
    Ran::of(imgverify().args(["airgap", "--format", "json"]).arg(path).args(options))
}

/// Makes one test for each set of arguments of a function that needs root.
macro_rules! root_tests {
    ($function:ident { $($name:ident: $($argument:expr),*;)* }) => {
        mod $function {
            #[allow(unused_imports)]
            use super::*;
            $(
                #[test]
                #[ignore = "needs root: run scripts/test"]
                fn $name() {
                    super::$function($($argument),*);
                }
            )*
        }
    };
}
use root_tests;
