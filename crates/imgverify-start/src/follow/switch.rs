//! A switch of user by a wrapper such as gosu, setpriv or sudo.

use bstr::ByteSlice;
use imgverify_engine::fs::path;

use super::options::Given;
use crate::{
    container::{Container, Refusal, changes::Effect},
    failure::{Halt, Reason},
    kernel::{access::Credentials, capabilities::Capabilities},
    problem::{Account, Fault},
    runc::user::{self, Database},
    workload::{Identity, environment::Environment, text::Text},
};

/// What becomes of the supplementary groups.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Groups {
    Kept,
    Cleared,
    /// Those that `/etc/group` lists for the new user.
    OfUser,
    Unknown,
}

/// A switch as a wrapper's arguments ask for it.
pub(crate) struct Switch {
    user: Option<Text>,
    group: Option<Text>,
    /// Whether the group is the user's own from `/etc/passwd`, if none is named.
    own_group: bool,
    groups: Groups,
}

impl Switch {
    /// Reads `user` or `user:group`.
    pub(crate) fn from_spec(spec: &Text) -> Self {
        let (user, group) = match spec.known().map(|spec| spec.split_once(':')) {
            Some(Some((user, ""))) => (user.into(), None),
            Some(Some((user, group))) => (user.into(), Some(group.into())),
            _ => (spec.clone(), None),
        };
        let groups = if group.is_some() { Groups::Cleared } else { Groups::OfUser };
        Self { user: Some(user), group, own_group: true, groups }
    }
}

impl Container<'_> {
    pub(crate) fn apply_setpriv(&mut self, options: &[Given]) -> Result<(), Halt> {
        let mut switch = Switch { user: None, group: None, own_group: false, groups: Groups::Kept };
        let mut keeps_capabilities = false;
        for (option, value) in options {
            match *option {
                "--reuid" => switch.user = Some(value.clone()),
                "--regid" => switch.group = Some(value.clone()),
                "--clear-groups" => switch.groups = Groups::Cleared,
                "--init-groups" => switch.groups = Groups::OfUser,
                "--groups" => switch.groups = Groups::Unknown,
                "--ambient-caps" => keeps_capabilities = true,
                "--reset-env" => {
                    self.process.environment = Environment::default();
                    self.process.environment.allow_any();
                    self.process.environment.export("PATH", Text::unknown());
                }
                _ => {}
            }
        }
        let capabilities = self.process.credentials.capabilities;
        self.switch_user("setpriv", &switch)?;
        if keeps_capabilities {
            self.process.credentials = Credentials::unknown();
        } else if self.process.credentials.is_known() {
            // setpriv keeps them until `execve`.
            self.process.credentials.capabilities = capabilities;
        }
        Ok(())
    }

    /// `chroot --userspec=USER / COMMAND`, which some images use in the place of gosu.
    pub(crate) fn apply_chroot(&mut self, options: &[Given]) -> Result<(), Halt> {
        if !options.iter().any(|(option, _)| *option == "--skip-chdir") {
            self.process.cwd = Some(Vec::new());
        }
        match options.iter().rfind(|(option, _)| *option == "--userspec") {
            Some((_, spec)) => self.switch_user("chroot", &Switch::from_spec(spec)),
            None => Ok(()),
        }
    }

    pub(crate) fn apply_chpst(&mut self, options: &[Given]) -> Result<(), Halt> {
        let mut switch = None;
        for (option, value) in options {
            match *option {
                // After a leading colon, the ids are numbers.
                "-u" => {
                    let spec = value.part(value.prefix().trim_start_matches(':'));
                    switch = Some(if spec.prefix().matches(':').count() > 1 {
                        Switch::from_spec(&Text::unknown())
                    } else {
                        Switch { groups: Groups::Cleared, ..Switch::from_spec(&spec) }
                    });
                }
                "-e" => {
                    self.process.environment.allow_any();
                    for name in ["PATH", "LD_LIBRARY_PATH"] {
                        self.process.environment.export(name, Text::unknown());
                    }
                }
                "-U" => ["UID", "GID"]
                    .iter()
                    .for_each(|name| self.process.environment.export(name, Text::unknown())),
                "-C" => self.process.cwd = None,
                _ => {}
            }
        }
        switch.map_or(Ok(()), |switch| self.switch_user("chpst", &switch))
    }

    /// The policy is taken to allow the command.
    pub(crate) fn apply_sudo(&mut self, options: &[Given]) -> Result<(), Halt> {
        let mut switch = Switch::from_spec(&"0".into());
        for (option, value) in options {
            let value = Some(value.part(value.prefix().trim_start_matches('#')));
            match *option {
                "-u" | "--user" => switch.user = value,
                "-g" | "--group" => switch.group = value,
                _ => {}
            }
        }
        self.switch_user("sudo", &switch)
    }

    /// The policy decides which variables the command gets, and may give it another PATH.
    pub(crate) fn apply_sudoers(&mut self) {
        let search_path = self.path_of_sudo().unwrap_or_else(Text::unknown);
        self.process.environment.allow_any();
        self.budget.spend_bytes(4 * self.process.weight());
        self.process.environment.export("PATH", search_path);
    }

    /// `None` unless the policy has no `secure_path`, or one for everybody.
    fn path_of_sudo(&mut self) -> Option<Text> {
        let mut search_path = self.process.environment.listed("PATH");
        let mark = self.touched.len();
        let mut files = vec![b"/etc/sudoers".to_vec()];
        if let Ok((real, _)) = self.resolve(b"/etc/sudoers.d").ok()? {
            files.extend(self.list(&real)?.iter().map(|name| path::join(&real, name)));
        }
        let mut settings = 0;
        for file in files {
            let text = self.read_if_present(&file).map_err(|halt| self.end_for(&halt)).ok()??;
            self.budget.charge(text.len()).ok()?;
            for line in text.to_str().ok()?.lines() {
                let words: Vec<&str> =
                    line.split([' ', '\t', '=', '"']).filter(|word| !word.is_empty()).collect();
                match words[..] {
                    ["Defaults", "secure_path", value] => {
                        search_path = Some(value.into());
                        settings += 1;
                    }
                    ["@includedir" | "#includedir", "/etc/sudoers.d"] => {}
                    ["@include" | "#include" | "@includedir" | "#includedir", ..] => return None,
                    _ if line.starts_with('#') => {}
                    _ if line.contains("secure_path") || line.contains("exempt_group") => {
                        return None;
                    }
                    _ => {}
                }
            }
        }
        if settings > 1 || self.may_have_changed(mark, &Effect::ON_CONTENTS) {
            return None;
        }
        search_path
    }

    /// Gives the current process the credentials that `wrapper` switches to.
    pub(crate) fn switch_user(&mut self, wrapper: &str, switch: &Switch) -> Result<(), Halt> {
        let target = self.target_of(wrapper, switch)?;
        let current = &self.process.credentials;
        let mut needed = 0;
        if switch.groups != Groups::Kept
            || target.as_ref().is_some_and(|new| new.gid != current.identity.gid)
        {
            needed |= Capabilities::SETGID;
        }
        if target.as_ref().is_some_and(|new| new.uid != current.identity.uid) {
            needed |= Capabilities::SETUID;
        }
        let lacking = Capabilities(needed & !current.capabilities.0);
        if lacking.0 != 0 && current.is_known() {
            return Err(self.switch_denied(wrapper, lacking));
        }

        if ["gosu", "su-exec"].contains(&wrapper) {
            self.set_home(target.as_ref().map(|identity| identity.uid));
        }
        let credentials = &mut self.process.credentials;
        match target {
            Some(identity) if switch.groups != Groups::Unknown => {
                if identity.uid != 0 {
                    credentials.capabilities = Capabilities::default();
                }
                credentials.identity = identity;
            }
            _ => *credentials = Credentials::unknown(),
        }
        Ok(())
    }

    /// `/etc/passwd` or `/etc/group` as the current process sees it, if that is known.
    pub(crate) fn accounts(&mut self, path: &str) -> Option<Database> {
        let text = match self.resolve(path.as_bytes()) {
            Ok(Ok((real, _))) => self.text(&real).map(Some),
            Ok(Err(Refusal::Undecided(_))) => return None,
            Ok(Err(_)) => Ok(None),
            Err(halt) => Err(halt),
        };
        let text = text.map_err(|halt| self.end_for(&halt)).ok()?;
        // A program that does not name the file is taken to leave its accounts as they are.
        // nss_wrapper, which is preloaded, answers from files of its own.
        let preloaded = self.process.environment.listed("LD_PRELOAD");
        let has_wrapper =
            preloaded.is_some_and(|list| list.known().is_none_or(|list| list.contains("nss")));
        if self.process.changes.name(path.as_bytes(), &Effect::ON_CONTENTS) || has_wrapper {
            return None;
        }
        Database::parse(text.as_deref(), self.budget)
    }

    /// Sets HOME to that of the user `uid` in `/etc/passwd`, as runc and gosu do.
    pub(crate) fn set_home(&mut self, uid: Option<u32>) {
        let home = uid.and_then(|uid| match self.accounts("/etc/passwd")?.row(&uid.to_string()) {
            Some(account) => account.get(5).map(|home| Text::from(home.as_str())),
            None => Some("/".into()),
        });
        self.process.environment.export("HOME", home.unwrap_or_else(Text::unknown));
    }

    /// Who the process becomes, if that is known.
    fn target_of(&mut self, wrapper: &str, switch: &Switch) -> Result<Option<Identity>, Halt> {
        let (Some(passwd), Some(group)) =
            (self.accounts("/etc/passwd"), self.accounts("/etc/group"))
        else {
            return Ok(None);
        };
        let mut identity = self.process.credentials.identity.clone();
        let mut account = None;
        if let Some(user) = &switch.user {
            let Some(user) = user.known().filter(|user| !user.is_empty()) else { return Ok(None) };
            account = passwd.row(user);
            identity.uid = match (account, user.parse()) {
                (Some(account), _) => user::number(account, 2),
                (None, Ok(uid)) => uid,
                (None, Err(_)) => {
                    return Err(self.no_account(wrapper, Account::User, user));
                }
            };
        }
        if let Some(name) = &switch.group {
            let Some(name) = name.known() else { return Ok(None) };
            identity.gid = match (group.row(name), name.parse()) {
                (_, Ok(gid)) => gid,
                (Some(row), _) => user::number(row, 2),
                (None, Err(_)) => {
                    return Err(self.no_account(wrapper, Account::Group, name));
                }
            };
        } else if switch.own_group
            && let Some(account) = account
        {
            identity.gid = user::number(account, 3);
        }
        match (switch.groups, account) {
            (Groups::Kept | Groups::Unknown, _) => {}
            (Groups::OfUser, Some(account)) => {
                identity.groups = group.groups_of(&account[0]).map(|(gid, _)| gid).collect();
            }
            _ => identity.groups.clear(),
        }
        Ok(Some(identity))
    }

    fn no_account(&self, wrapper: &str, account: Account, name: &str) -> Halt {
        let problem = Fault::SwitchToUnknown { wrapper: wrapper.into(), account }
            .at(account.file().as_bytes())
            .printing(format!("{wrapper}: unable to find {account}"));
        self.fail(Reason::UnknownUser.of(name), problem)
    }

    fn switch_denied(&self, wrapper: &str, lacking: Capabilities) -> Halt {
        let uid = self.process.credentials.identity.uid;
        let symptom = match wrapper {
            "gosu" => "error: failed switching to user: operation not permitted".into(),
            _ => format!("{wrapper}: Operation not permitted"),
        };
        let problem = Fault::SwitchDenied { wrapper: wrapper.into(), uid, lacking }.into_problem();
        self.fail(Reason::SwitchDenied.of(wrapper), problem.printing(symptom))
    }
}
