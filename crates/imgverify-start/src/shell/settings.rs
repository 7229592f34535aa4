//! The builtins that change a shell's options, arguments and traps.

use super::{
    builtins::after_dashes,
    interpreter::{Abort, Dialect, Shell, UNDECIDED},
    invoke::Invocation,
    state::{Setting, State},
};
use crate::{container::process::Status, problem::Objection, workload::text::Text};

impl Shell<'_, '_> {
    pub(super) fn set(&mut self, operands: &[Text], state: &mut State) -> Result<Status, Abort> {
        if operands.is_empty() {
            self.print(state, &Text::unknown());
        }
        if let Some(bad) = self.container.bad_option(self.dialect, &self.program, operands) {
            // busybox survives a name that it does not know.
            if self.is_strict && (self.dialect != Dialect::Busybox || bad.earlier.is_none()) {
                return Err(Abort::Refused(bad.objection));
            }
            let earlier = bad.earlier.unwrap_or_default();
            state.options = Invocation::parse(state.options, &earlier).ok_or(UNDECIDED)?.options;
            return Ok(self.fail_builtin(state, bad.objection));
        }
        let parsed = Invocation::parse(state.options, operands).ok_or(UNDECIDED)?;
        state.options = parsed.options;
        if parsed.has_dashes || !parsed.operands.is_empty() {
            state.arguments = parsed.operands.into();
        }
        Ok(Status::Success)
    }

    pub(super) fn shift(&mut self, operands: &[Text], state: &mut State) -> Result<Status, Abort> {
        let count: Option<usize> =
            operands.first().map_or(Some(1), |count| count.known()?.parse().ok());
        self.spend_bytes(4 * state.arguments.len())?;
        match count {
            Some(count)
                if !state.arguments.iter().take(count).any(|argument| *argument == Text::Any) =>
            {
                if let Some(rest) = state.arguments.get(count..) {
                    state.arguments = rest.into();
                    return Ok(Status::Success);
                }
                match self.dialect {
                    Dialect::Dash => Err(Abort::Exit),
                    Dialect::Posix => Err(UNDECIDED),
                    _ => Ok(Status::Failure(Some(1))),
                }
            }
            _ => {
                state.arguments = [Text::Any].into();
                Ok(Status::Unknown)
            }
        }
    }

    pub(super) fn trap(&mut self, operands: &[Text], state: &mut State) -> Result<Status, Abort> {
        let operands = after_dashes(operands);
        let (handler, signals) = match operands {
            [] => return Err(UNDECIDED),
            [_] => ("".into(), operands),
            [handler, signals @ ..] if handler.is("-") || handler.is("0") => ("".into(), signals),
            [handler, signals @ ..] => (handler.clone(), signals),
        };
        for signal in signals {
            match signal.known().ok_or(UNDECIDED)?.to_ascii_uppercase().as_str() {
                name if self.dialect == Dialect::Dash
                    && (name == "ERR" || name.starts_with("SIG")) =>
                {
                    let what =
                        if name == "ERR" { "a trap on ERR" } else { "SIG in a signal's name" };
                    return Ok(self.fail_builtin(state, Objection::Lacks(what)));
                }
                "EXIT" | "SIGEXIT" | "0" => state.on_exit = handler.clone(),
                "ERR" => state.on_error = handler.clone(),
                "DEBUG" | "RETURN" | "CHLD" | "SIGCHLD" => return Err(UNDECIDED),
                _ => {}
            }
        }
        Ok(Status::Success)
    }

    pub(super) fn shopt(&mut self, operands: &[Text], state: &mut State) -> Result<Status, Abort> {
        let setting = match operands.first().map_or("", Text::prefix) {
            "-s" => Setting::On,
            "-u" => Setting::Off,
            "-o" | "-so" | "-os" | "-uo" | "-ou" => return Err(UNDECIDED),
            _ => Setting::Either,
        };
        if setting == Setting::Either || operands.len() == 1 {
            self.print(state, &Text::unknown());
        }
        for operand in operands {
            match operand.known().ok_or(UNDECIDED)? {
                "nocasematch" => state.options.nocasematch = setting,
                "nullglob" | "dotglob" | "globstar" | "failglob" | "nocaseglob" => {
                    state.options.noglob = Setting::Either
                }
                // These change how commands run. The others are for a terminal, or are allowed for.
                "-o" | "cdable_vars" | "execfail" | "extdebug" | "lastpipe"
                | "localvar_inherit" | "sourcepath" => return Err(UNDECIDED),
                name if name.starts_with("compat") => return Err(UNDECIDED),
                _ => {}
            }
        }
        Ok(Status::Unknown)
    }
}
