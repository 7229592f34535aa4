//! Programs that set something up and then execute the command in their arguments.

use imgverify_engine::{fs::path, report::End};

use super::{
    options::{Given, Syntax},
    switch::Switch,
};
use crate::{
    container::{
        Container,
        process::{Ending, Status},
    },
    kernel::exec::Loaded,
    runc::lookup::Caller,
    workload::{
        environment::{Environment, Variable},
        provenance::Place,
        text::Text,
    },
};

/// What a wrapper changes for its command.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Nothing,
    /// Its first operand is a setting, such as a duration.
    Setting,
    Environment,
    /// Its first operand is `user` or `user:group`.
    User,
    Setpriv,
    Chpst,
    Sudo,
    Chroot,
}

struct Wrapper {
    names: &'static [&'static str],
    syntax: Syntax,
    action: Action,
}

const fn wrapper(
    names: &'static [&'static str],
    flags: &'static str,
    with_value: &'static str,
    action: Action,
) -> Wrapper {
    Wrapper { names, syntax: Syntax { flags, with_value }, action }
}

/// An option that is not listed, such as `--version`, ends the check at the wrapper.
const WRAPPERS: [Wrapper; 17] = [
    wrapper(
        &["tini", "tini-static", "tini-amd64", "tini-arm64", "docker-init"],
        "-s -v -w -g",
        "-p -e",
        Action::Nothing,
    ),
    wrapper(&["dumb-init"], "-c --single-child -v --verbose", "-r --rewrite", Action::Nothing),
    wrapper(&["catatonit", "podman-init"], "-g", "", Action::Nothing),
    wrapper(&["nohup"], "", "", Action::Nothing),
    // In `nice -10` the digits are the adjustment.
    wrapper(&["nice"], "-0 -1 -2 -3 -4 -5 -6 -7 -8 -9", "-n --adjustment", Action::Nothing),
    wrapper(&["ionice"], "-t --ignore", "-c --class -n --classdata", Action::Nothing),
    wrapper(&["stdbuf"], "", "-i -o -e --input --output --error", Action::Nothing),
    wrapper(
        &["numactl"],
        "-l --localalloc",
        "-i --interleave -m --membind -N --cpunodebind",
        Action::Nothing,
    ),
    wrapper(
        &["timeout"],
        "-v --verbose --foreground --preserve-status",
        "-s --signal -k --kill-after",
        Action::Setting,
    ),
    wrapper(&["taskset"], "-a --all-tasks -c --cpu-list", "", Action::Setting),
    wrapper(&["chrt"], "-b --batch -f --fifo -i --idle -o --other -r --rr", "", Action::Setting),
    wrapper(
        &["env"],
        "-i --ignore-environment -v --debug",
        "-u --unset -C --chdir",
        Action::Environment,
    ),
    wrapper(&["gosu", "su-exec", "s6-setuidgid", "setuidgid"], "", "", Action::User),
    wrapper(
        &["setpriv"],
        "--clear-groups --init-groups --keep-groups --nnp --no-new-privs --reset-env",
        "--reuid --regid --groups --inh-caps --ambient-caps --bounding-set --pdeathsig",
        Action::Setpriv,
    ),
    wrapper(&["chpst"], "-v -P -0 -1 -2", "-u -U -e -C -n -m -d -o -p -f -c -r -t", Action::Chpst),
    wrapper(
        &["sudo"],
        "-E --preserve-env -H --set-home -n --non-interactive -S",
        "-u --user -g --group",
        Action::Sudo,
    ),
    wrapper(&["chroot"], "--skip-chdir", "--userspec", Action::Chroot),
];

/// Splits the argument of `env -S`, unless it has quotes or variables.
fn split_string(arguments: &[Text]) -> Option<Vec<Text>> {
    let (mut source, mut rest) = arguments.split_first()?;
    let mut words = source.known()?.strip_prefix("-S")?;
    if words.is_empty() {
        (source, rest) = rest.split_first()?;
        words = source.known()?;
    }
    if words.contains(['$', '"', '\'', '\\', '#']) {
        return None;
    }
    let words = words.split_ascii_whitespace().map(|word| source.part(word));
    Some(words.chain(rest.iter().cloned()).collect())
}

/// Marks the first word of `command` as a command, if it was written where `wrapper` was.
/// In a script, what follows an assignment may be the rest of a value that lacks its quotes.
fn with_command(wrapper: &Text, command: &[Text], after_assignment: bool) -> Vec<Text> {
    let is_meant = match (wrapper.provenance().place, command[0].provenance().place) {
        (of_wrapper, own) if of_wrapper == own => !after_assignment,
        (Place::Argument(_), Place::Argument(_)) => true,
        _ => false,
    };
    let mut command = command.to_vec();
    if is_meant {
        command[0] = command[0].as_command();
    }
    command
}

impl Container<'_> {
    /// `None` if `name` is no wrapper, or is not known to start a command with these arguments.
    pub(crate) fn run_wrapper(
        &mut self,
        name: &str,
        loaded: &Loaded,
        arguments: &[Text],
    ) -> Option<Ending> {
        let wrapper = WRAPPERS.iter().find(|wrapper| wrapper.names.contains(&name))?;
        let split = if name == "env" { split_string(arguments) } else { None };
        self.budget.spend_bytes(
            self.process.weight() + split.as_ref().map_or(0, |words| 32 * words.len()),
        );
        let (options, mut command) = wrapper.syntax.split(split.as_deref().unwrap_or(arguments))?;
        let mut setting = &Text::Any;
        if matches!(wrapper.action, Action::Setting | Action::User | Action::Chroot) {
            (setting, command) = command.split_first()?;
            if *setting == Text::Any {
                return Some(self.undecided(End::Undecided));
            }
        }
        let operands = command.len();
        if wrapper.action == Action::Environment {
            command = self.apply_env(&options, command);
        } else if wrapper.action == Action::Sudo {
            self.apply_sudoers();
            command = self.apply_env(&[], command);
        }
        if command.is_empty() {
            return None;
        }
        let command = &with_command(&loaded.arguments[0], command, command.len() < operands);

        let mark = self.touched.len();
        let switched = match wrapper.action {
            Action::User => self.switch_user(name, &Switch::from_spec(setting)),
            Action::Chpst => self.apply_chpst(&options),
            Action::Sudo => self.apply_sudo(&options),
            Action::Setpriv => self.apply_setpriv(&options),
            Action::Chroot if setting.is("/") => self.apply_chroot(&options),
            Action::Chroot => return None,
            _ => Ok(()),
        };
        if let Err(halt) = switched {
            return Some(self.halted(halt, mark));
        }
        let caller =
            if name == "env" && loaded.interprets { Caller::Env } else { Caller::Wrapper(name) };
        let is_applet = path::split(&loaded.real).1.starts_with(b"busybox");
        let mut ending = if is_applet {
            self.run_from_busybox(self.process.clone(), command, caller, &loaded.real)
        } else {
            self.run(self.process.clone(), command, caller)
        };
        ending.stays &= name != "timeout";
        // The wrapper may fail by itself, and tini can map a status to 0.
        let maps_failure =
            |(option, value): &Given| *option == "-e" && !value.is("143") && !value.is("130");
        if ending.status == Status::Success
            || (name != "stdbuf" && options.iter().any(maps_failure))
        {
            (ending.status, ending.fault) = (Status::Unknown, None);
        }
        Some(ending)
    }

    /// Applies the options and assignments of `env`, and gives the command after them.
    fn apply_env<'t>(&mut self, options: &[Given], mut operands: &'t [Text]) -> &'t [Text] {
        let process = &mut self.process;
        if operands.first().is_some_and(|first| first.is("-")) {
            process.environment = Environment::default();
            operands = &operands[1..];
        }
        for (option, value) in options {
            match (*option, value.known()) {
                ("-i" | "--ignore-environment", _) => process.environment = Environment::default(),
                ("-u" | "--unset", Some(name)) => {
                    process.environment.put(name, Variable::default())
                }
                ("-u" | "--unset", None) => {
                    process.environment.allow_any();
                    if !self.budget.spend_bytes(4 * process.weight()) {
                        return operands;
                    }
                }
                ("-C" | "--chdir", _) => process.cwd = None,
                _ => {}
            }
        }
        while let Some((operand, rest)) = operands.split_first()
            && let Some((name, value)) = operand.prefix().split_once('=')
        {
            process.environment.export(name, operand.part(value).of_variable(name));
            operands = rest;
        }
        operands
    }
}
