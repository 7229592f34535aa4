//! The layout of the help: `-h` fits one screen, and `--help` has the rest under headings.

use clap::{Arg, Command};

/// The options that `-h` shows for each command. It gives the first clause of each one's help.
const MAIN_OPTIONS: [(&str, &str); 8] = [
    ("airgap", "node checksums expect manifests platform"),
    ("registry", "expect manifests registries auth_file platform"),
    ("node", "pod root against fetch format"),
    ("repair", "apply force root against fetch"),
    ("export", "output root"),
    ("watch", "every listen repair fetch output"),
    ("summary", "nodes max_age format verbose"),
    ("kubectl-imgverify", "namespace context repair yes verbose"),
];
const HEADINGS: [(&str, &str); 6] = [
    ("Where the node is", "address root snapshotter snapshotter_root namespace host_root"),
    (
        "What to check",
        "pod quick new platform expect importer default_registry subids discard_unpacked_layers",
    ),
    ("Repair", "force reclaim unattended boot quarantine quarantine_limit"),
    ("Reading", "cache no_cache direct no_direct mount_views limit_rate jobs"),
    ("Exit status", "allow deny origin"),
    ("Output", "format output node_name quiet verbose"),
];

pub trait Layout {
    fn with_layout(self) -> Self;
}

impl Layout for Command {
    fn with_layout(self) -> Self {
        let main = MAIN_OPTIONS.iter().find(|(name, _)| *name == self.get_name());
        let main = main.map_or("", |(_, options)| options);
        let command = self.mut_subcommands(Self::with_layout).mut_args(|arg| place(arg, main));
        let Some(examples) = command.get_after_help().map(ToString::to_string) else {
            return command;
        };
        let first_two = examples.lines().take(3).collect::<Vec<_>>().join("\n");
        command.after_help(first_two).after_long_help(examples)
    }
}

fn place(arg: Arg, main_options: &str) -> Arg {
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let arg = arg.long_help(help.clone());
    let is_among = |options: &str| options.split(' ').any(|id| id == arg.get_id().as_str());
    if arg.is_positional() || is_among(main_options) {
        let end = [". ", "; ", ": ", " ["].iter().filter_map(|mark| help.find(mark)).min();
        return arg.help(help[..end.unwrap_or(help.len())].to_owned()).help_heading(None);
    }
    match HEADINGS.iter().find(|(_, options)| is_among(options)) {
        Some((heading, _)) => arg.hide_short_help(true).help_heading(*heading),
        None => arg.hide_short_help(true),
    }
}
