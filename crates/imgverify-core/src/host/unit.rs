//! What the files of a service say about its command and its variables.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use imgverify_engine::fs::host::Host;

pub(crate) type Variables = BTreeMap<String, String>;

/// Where systemd has its settings. A file in an earlier folder hides one of its name in a later.
const FOLDERS: [&str; 5] =
    ["/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd", "/lib/systemd"];

/// The words of a systemd service's `ExecStart`.
pub(crate) fn command(host: &Host, unit: &str) -> Vec<String> {
    let lines = Settings::of_service(host, unit).list("ExecStart");
    lines.last().and_then(|line| shlex::split(line)).unwrap_or_default()
}

/// The variables that systemd or OpenRC starts a service with.
pub(crate) fn environment(host: &Host, unit: &str) -> Variables {
    let mut variables = Variables::new();
    let service = Settings::of_service(host, unit);
    if service.0.is_empty() {
        // OpenRC's own file, and those that the installer of k3s makes its script read.
        let (own, of_k3s) = (format!("/etc/conf.d/{unit}"), format!("/etc/rancher/k3s/{unit}.env"));
        if host.find(&of_k3s).is_some() {
            variables.extend(variables_in(host, "/etc/environment"));
        }
        variables.extend(variables_in(host, &own));
        variables.extend(variables_in(host, &of_k3s));
        return variables;
    }

    let expand = |text: &str| {
        let parts =
            text.split("%%").map(|part| part.replace("%n", "%N.service").replace("%N", unit));
        parts.collect::<Vec<_>>().join("%")
    };
    let words = |line: &String| shlex::split(&expand(line)).unwrap_or_default();
    let manager = Settings::read(host, "system.conf", &["system.conf.d"]);
    let assignments = [manager.list("DefaultEnvironment"), service.list("Environment")].concat();
    for assignment in assignments.iter().flat_map(words) {
        if let Some((name, value)) = assignment.split_once('=') {
            variables.insert(name.into(), value.into());
        }
    }
    for file in service.list("EnvironmentFile") {
        variables.extend(variables_in(host, expand(&file).trim_start_matches('-')));
    }
    for name in service.list("UnsetEnvironment").iter().flat_map(words) {
        variables.remove(&name);
    }
    variables
}

/// The variables in a file of `NAME=value` lines, which may be a shell script that exports them.
pub(crate) fn variables_in(host: &Host, file: &str) -> Variables {
    let mut variables = Variables::new();
    for (name, value) in assignments(&host.read(file).unwrap_or_default()) {
        let quoted = value.starts_with(['"', '\'']).then(|| shlex::split(&value)).flatten();
        let name = name.strip_prefix("export ").unwrap_or(&name).trim();
        variables.insert(name.into(), quoted.map_or(value, |words| words.concat()));
    }
    variables
}

/// The `key=value` lines of a text, without its comments and with continued lines joined.
fn assignments(text: &str) -> Vec<(String, String)> {
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    let joined = lines.collect::<Vec<_>>().join("\n").replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once('='));
    pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect()
}

/// The lines of one file of systemd and of its drop-ins, in the order in which they apply.
struct Settings(Vec<(String, String)>);

impl Settings {
    fn of_service(host: &Host, unit: &str) -> Self {
        let file = format!("system/{unit}.service");
        Self::read(host, &file, &[&format!("{file}.d"), "system/service.d"])
    }

    fn read(host: &Host, file: &str, drop_in_folders: &[&str]) -> Self {
        let main = FOLDERS.iter().find_map(|top| host.read(Path::new(top).join(file)));
        let mut drop_ins: BTreeMap<_, PathBuf> = BTreeMap::new();
        for folder in drop_in_folders {
            for path in FOLDERS.iter().flat_map(|top| host.list(Path::new(top).join(folder))) {
                if path.extension() == Some("conf".as_ref()) {
                    drop_ins.entry(path.file_name().map(ToOwned::to_owned)).or_insert(path);
                }
            }
        }
        let texts = main.into_iter().chain(drop_ins.values().filter_map(|path| host.read(path)));
        Self(texts.flat_map(|text| assignments(&text)).collect())
    }

    /// The values of `key`. An empty one clears those before it.
    fn list(&self, key: &str) -> Vec<String> {
        let mut values = Vec::new();
        for (_, value) in self.0.iter().filter(|(own, _)| own == key) {
            if value.is_empty() {
                values.clear();
            } else {
                values.push(value.clone());
            }
        }
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_give_a_service_a_variable_is_read() {
        let unit = ("lib/systemd/system/a.service", "[Service]\nEnvironment=A=unit\n");
        let drop_in = "etc/systemd/system/a.service.d/proxy.conf";
        let with_file = (drop_in, "EnvironmentFile=-/etc/default/%N\nEnvironment=A=later\n");
        let manager = ("etc/systemd/system.conf.d/a.conf", "DefaultEnvironment=A=all");
        type Files<'a> = &'a [(&'a str, &'a str)];
        let cases: [(Files<'_>, Option<&str>); 12] = [
            (&[unit, manager], Some("unit")),
            (&[(unit.0, "ExecStart=a"), manager], Some("all")),
            (&[unit, ("etc/systemd/system/a.service", "ExecStart=a")], None),
            (&[unit, (drop_in, "Environment=\"B=1\" \\\r\n# no\r\n 'A=p%%40 q'")], Some("p%40 q")),
            (&[unit, (drop_in, "#Environment=A=old")], Some("unit")),
            (&[unit, (drop_in, "Environment=")], None),
            (&[unit, (drop_in, "UnsetEnvironment=B A")], None),
            (
                &[
                    (drop_in, "Environment=A=1"),
                    ("run/systemd/system/a.service.d/z.conf", "Environment=A=2"),
                ],
                Some("2"),
            ),
            (&[with_file], Some("later")),
            (&[with_file, ("etc/default/a", "A='x y'\n")], Some("x y")),
            (&[("etc/conf.d/a", "export A=\"b\" # why\n")], Some("b")),
            (&[("etc/rancher/k3s/a.env", "A=b, c\n")], Some("b, c")),
        ];
        for (files, expected) in cases {
            let top = tempfile::tempdir().unwrap();
            for (name, text) in files {
                testkit::archive::save(&top, name, text);
            }
            let found = environment(&Host::new(Some(top.path())), "a");
            assert_eq!(found.get("A").map(String::as_str), expected, "{files:?}");
        }
    }
}
