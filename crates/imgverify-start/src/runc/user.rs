//! Users and groups, resolved as containerd resolves them.

use std::sync::Arc;

use imgverify_engine::{
    layer::meta::Kind,
    report::End,
    rootfs::view::{self, Stop, View},
};

use crate::{
    Problem,
    budget::Meter,
    failure::{Halt, Reason},
    problem::{Account, Fault, Hint},
    workload::{Identity, User},
};

/// The lines of passwd or group, split at colons. `None` if the image has no such file.
pub(crate) struct Database(Option<Vec<Vec<String>>>);

impl Database {
    /// `None` if the budget does not allow it.
    pub(crate) fn parse(text: Option<&[u8]>, meter: &Meter<'_>) -> Option<Self> {
        let Some(text) = text else { return Some(Self(None)) };
        let fields = || text.iter().filter(|byte| matches!(byte, b':' | b'\n')).count();
        if !meter.spend_bytes(4 * text.len()) || !meter.spend_bytes(16 * fields()) {
            return None;
        }
        let split = |line: &str| line.trim().split(':').map(String::from).collect();
        let text = String::from_utf8_lossy(text);
        Some(Self(Some(text.lines().filter(|line| !line.trim().is_empty()).map(split).collect())))
    }

    fn read(
        mut view: &dyn View,
        path: &str,
        touched: &mut Vec<Vec<u8>>,
        meter: &Meter<'_>,
    ) -> Result<Self, Halt> {
        touched.push(path.into());
        let text: Arc<[u8]> = match view::resolve(&mut view, b"", path.as_bytes()) {
            Ok((real, stat)) if stat.kind == Kind::File => {
                touched.push(real.clone());
                view.text(&real)?
            }
            Err(Stop::Unreadable(unreadable)) => return Err(unreadable.into()),
            _ => return Ok(Self(None)),
        };
        Self::parse(Some(&text), meter).ok_or(Halt::Undecided(End::Limit))
    }

    fn rows(&self) -> impl Iterator<Item = &Vec<String>> {
        self.0.iter().flatten()
    }

    /// The first row with this name, or with this id if `key` is a number.
    pub(crate) fn row(&self, key: &str) -> Option<&Vec<String>> {
        match key.parse::<u32>() {
            Ok(id) => self.rows().find(|row| number(row, 2) == id),
            Err(_) => self.rows().find(|row| row[0] == key),
        }
    }

    /// The ids of the groups that list the user `name`, with their names.
    pub(crate) fn groups_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (u32, &'a str)> {
        let lists_user = move |row: &&Vec<String>| {
            let members = row.get(3).map_or("", String::as_str);
            !row[0].starts_with('#') && members.split(',').any(|member| member == name)
        };
        self.rows().filter(lists_user).map(|row| (number(row, 2), row[0].as_str()))
    }

    fn named(&self, name: &str, account: Account) -> Result<&Vec<String>, Halt> {
        self.rows().find(|row| row[0] == name).ok_or_else(|| {
            let file = account.file();
            let problem = Fault::UnknownAccount(account, name.into()).at(file.as_bytes());
            let problem = match self.0 {
                Some(_) => problem.printing(format!("no {account}s found")),
                None => Problem { hint: Some(Hint::NoFile), ..problem }
                    .printing(format!("open {file}: no such file or directory")),
            };
            Halt::early(Reason::UnknownUser.of(name), problem)
        })
    }
}

/// A numeric field. Like containerd's parser, this takes a malformed one as 0.
pub(crate) fn number(row: &[String], field: usize) -> u32 {
    row.get(field).and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// Resolves `user`, and adds the paths that it reads to `touched`.
pub(crate) fn resolve(
    view: &dyn View,
    user: &User,
    touched: &mut Vec<Vec<u8>>,
    meter: &Meter<'_>,
) -> Result<Identity, Halt> {
    let (spelled, more_groups, image_groups) = match user {
        User::Resolved(identity) => return Ok(identity.clone()),
        User::Spelled { user, groups, image_groups } => (user.as_str(), groups, *image_groups),
    };
    let parts: Vec<&str> =
        if spelled.is_empty() { vec!["0", "0"] } else { spelled.split(':').collect() };
    let id = |part: &str| part.parse::<i64>().ok();
    let out_of_range =
        |part: &&str| id(part).is_some_and(|id| !(0..=i32::MAX.into()).contains(&id));
    if parts.len() > 2 || parts.iter().any(out_of_range) {
        let problem =
            Fault::InvalidUser(spelled.into()).printing(format!("invalid USER value {spelled:?}"));
        return Err(Halt::early(Reason::UnknownUser.of(spelled), problem));
    }

    let passwd = Database::read(view, "/etc/passwd", touched, meter)?;
    let group = Database::read(view, "/etc/group", touched, meter)?;
    let (uid, account) = match id(parts[0]) {
        Some(uid) => (uid as u32, passwd.rows().find(|row| number(row, 2) == uid as u32)),
        None => passwd.named(parts[0], Account::User).map(|row| (number(row, 2), Some(row)))?,
    };
    let gid = match parts.get(1).map(|part| (id(part), part)) {
        Some((Some(gid), _)) => gid as u32,
        Some((None, name)) => number(group.named(name, Account::Group)?, 2),
        None => account.map_or(0, |row| number(row, 3)),
    };
    let mut groups = more_groups.clone();
    if image_groups && let Some(account) = account {
        // containerd skips a group that has the user's own name.
        let others = group.groups_of(&account[0]).filter(|(_, name)| *name != account[0]);
        groups.extend(others.map(|(gid, _)| gid));
    }
    Ok(Identity { uid, gid, groups })
}

/// runc cannot switch to an id that the container's user namespace does not map.
pub(crate) fn check_mapped(identity: &Identity, highest: u32) -> Result<(), Halt> {
    let ids = [identity.uid, identity.gid].into_iter().chain(identity.groups.iter().copied());
    let Some(id) = ids.max().filter(|id| *id > highest) else { return Ok(()) };
    let problem =
        Fault::UnmappedId { id, highest }.printing("unable to setup user: invalid argument");
    Err(Halt::early(Reason::UnknownUser.of(id.to_string()), problem))
}
