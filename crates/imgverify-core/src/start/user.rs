//! Users and groups, resolved as containerd resolves them.

use std::sync::Arc;

use super::{Halt, Identity, Reason, User};
use crate::{
    Code,
    layer::meta::Kind,
    report::Draft,
    rootfs::view::{self, Stop, View},
};

/// The lines of passwd or group, split at colons. `None` if the image has no such file.
struct Database(Option<Vec<Vec<String>>>);

impl Database {
    fn read(mut view: &dyn View, path: &str, touched: &mut Vec<Vec<u8>>) -> Result<Self, Halt> {
        touched.push(path.into());
        let text: Arc<[u8]> = match view::resolve(&mut view, b"", path.as_bytes()) {
            Ok((real, stat)) if stat.kind == Kind::File => {
                touched.push(real.clone());
                view.text(&real)?
            }
            Err(Stop::Unreadable(unreadable)) => return Err(unreadable.into()),
            _ => return Ok(Self(None)),
        };
        let split = |line: &str| line.trim().split(':').map(String::from).collect();
        let text = String::from_utf8_lossy(&text);
        Ok(Self(Some(text.lines().filter(|line| !line.trim().is_empty()).map(split).collect())))
    }

    fn rows(&self) -> impl Iterator<Item = &Vec<String>> {
        self.0.iter().flatten()
    }

    fn named(&self, name: &str, noun: &str, path: &str) -> Result<&Vec<String>, Halt> {
        self.rows().find(|row| row[0] == name).ok_or_else(|| {
            let draft =
                Draft::new(Code::UserUnknown, format!("the {noun} {name:?} is not in {path}"))
                    .path(path.as_bytes())
                    .fix(format!("use a numeric id, or add the {noun} to {path}"));
            Halt::early(
                Reason::UnknownUser.of(name),
                match self.0 {
                    Some(_) => draft.symptom(format!("no {noun}s found")),
                    None => draft
                        .cause(format!("the image has no {path}"))
                        .symptom(format!("open {path}: no such file or directory")),
                },
            )
        })
    }
}

/// A numeric field. Like containerd's parser, this takes a malformed one as 0.
fn number(row: &[String], field: usize) -> u32 {
    row.get(field).and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// Resolves `user`, and adds the paths that it reads to `touched`.
pub(super) fn resolve(
    view: &dyn View,
    user: &User,
    touched: &mut Vec<Vec<u8>>,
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
        return Err(Halt::early(
            Reason::UnknownUser.of(spelled),
            Draft::new(Code::UserUnknown, format!("{spelled:?} is not a valid user"))
                .symptom(format!("invalid USER value {spelled:?}"))
                .fix("write user or user:group, with ids below 2147483648"),
        ));
    }

    let passwd = Database::read(view, "/etc/passwd", touched)?;
    let group = Database::read(view, "/etc/group", touched)?;
    let (uid, account) = match id(parts[0]) {
        Some(uid) => (uid as u32, passwd.rows().find(|row| number(row, 2) == uid as u32)),
        None => {
            passwd.named(parts[0], "user", "/etc/passwd").map(|row| (number(row, 2), Some(row)))?
        }
    };
    let gid = match parts.get(1).map(|part| (id(part), part)) {
        Some((Some(gid), _)) => gid as u32,
        Some((None, name)) => number(group.named(name, "group", "/etc/group")?, 2),
        None => account.map_or(0, |row| number(row, 3)),
    };
    let mut groups = more_groups.clone();
    if let Some(name) = account.map(|row| &row[0]).filter(|_| image_groups) {
        let lists_user = |row: &&Vec<String>| {
            let members = row.get(3).map(|members| members.split(','));
            !row[0].starts_with('#')
                && row[0] != *name
                && members.is_some_and(|mut all| all.any(|member| member == name))
        };
        groups.extend(group.rows().filter(lists_user).map(|row| number(row, 2)));
    }
    Ok(Identity { uid, gid, groups })
}
