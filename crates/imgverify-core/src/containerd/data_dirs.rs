//! The data directory that a distribution has been told to use, read from its settings so that the
//! store of a stopped one is found.

use std::path::{Path, PathBuf};

use imgverify_engine::fs::host::{Host, Unread};
use serde::{Deserialize, de::IgnoredAny};
use serde_saphyr::options::DuplicateKeyPolicy;

use crate::host::{
    process::{Process, flag},
    unit::{command, variables_in},
};

const SNAP_DOCKER_SETTINGS: &str = "/var/snap/docker/current/config/daemon.json";

/// For `program` k3s or rke2. A flag wins over a variable, and that over the config files.
pub(crate) fn rancher(host: &Host, program: &str) -> Vec<PathBuf> {
    let configured =
        rancher_files(host, program).into_iter().filter_map(|read| read.ok()?.data_dir).next_back();
    let variable = format!("{}_DATA_DIR", program.to_uppercase());
    let mut folders = Vec::new();
    for unit in rancher_units(program) {
        let environment_files =
            [format!("/etc/systemd/system/{unit}.service.env"), format!("/etc/default/{unit}")];
        let given = flag(&command(host, &unit), &["data-dir", "d"]);
        let set =
            environment_files.iter().find_map(|file| variables_in(host, file).remove(&variable));
        folders.extend(given.or(set));
    }
    if folders.is_empty() {
        folders.extend(configured);
    }
    absolute(folders)
}

/// The flags that k3s or rke2 adds to its kubelet's. Those in its unit come last.
pub(super) fn kubelet_arguments(host: &Host, program: &str) -> Vec<String> {
    let mut arguments = Vec::new();
    for settings in rancher_files(host, program).into_iter().flatten() {
        if let Some(own) = settings.kubelet_arg {
            arguments = own.into_list();
        }
        arguments.extend(settings.more_kubelet_arg.into_iter().flat_map(OneOrMore::into_list));
    }
    for unit in rancher_units(program) {
        let command = command(host, &unit);
        // The flag can be repeated, so each word is looked at with the next.
        for words in command.windows(2) {
            arguments.extend(flag(words, &["kubelet-arg"]));
        }
    }
    arguments.iter().map(|own| format!("--{}", own.trim_start_matches('-'))).collect()
}

fn rancher_units(program: &str) -> [String; 3] {
    [program.into(), format!("{program}-server"), format!("{program}-agent")]
}

#[derive(Default, Deserialize)]
struct RancherSettings {
    #[serde(rename = "data-dir", alias = "d")]
    data_dir: Option<String>,
    #[serde(rename = "kubelet-arg")]
    kubelet_arg: Option<OneOrMore>,
    #[serde(rename = "kubelet-arg+")]
    more_kubelet_arg: Option<OneOrMore>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore {
    One(String),
    More(Vec<String>),
    /// It must not hide the data directory.
    Other(IgnoredAny),
}

impl OneOrMore {
    fn into_list(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::More(list) => list,
            Self::Other(_) => Vec::new(),
        }
    }
}

/// Each config file of k3s or rke2, in the order in which they apply.
fn rancher_files(host: &Host, program: &str) -> Vec<Result<RancherSettings, Unread>> {
    let main = format!("/etc/rancher/{program}/config.yaml");
    let mut files = vec![PathBuf::from(&main)];
    files.extend(host.list(format!("{main}.d")));
    files.retain(|file| file.extension().is_some_and(|end| end == "yaml" || end == "yml"));
    let mut read = Vec::new();
    for file in files {
        let (Some(path), Some(text)) = (host.find(&file), host.read(&file)) else { continue };
        // k3s reads the first document, and takes the last value of a repeated key.
        let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins };
        let documents = serde_saphyr::from_multiple_with_options::<RancherSettings>(&text, options);
        read.push(match documents {
            Ok(documents) => Ok(documents.into_iter().next().unwrap_or_default()),
            // The parser's own text shows the line, which may hold the cluster's token.
            Err(error) => {
                let line = error.location().map_or(1, |place| place.line());
                Err(Unread { path, why: format!("line {line} is not valid YAML") })
            }
        });
    }
    read
}

/// The config files of k3s and rke2 that may name a data directory, and cannot be decoded.
pub(crate) fn unread_of_kubernetes(host: &Host) -> Vec<Unread> {
    let files = ["k3s", "rke2"].into_iter().flat_map(|program| rancher_files(host, program));
    files.filter_map(Result::err).collect()
}

/// The daemon.json of the system's Docker and of snap's, if they cannot be decoded.
pub(crate) fn unread_of_docker(host: &Host) -> Vec<Unread> {
    let read = [docker_data_root(host), data_root_in(host, Path::new(SNAP_DOCKER_SETTINGS))];
    read.into_iter().filter_map(Result::err).collect()
}

pub(crate) fn k0s(host: &Host) -> Vec<PathBuf> {
    let units = ["k0sworker", "k0scontroller"];
    absolute(units.iter().filter_map(|unit| flag(&command(host, unit), &["data-dir"])))
}

/// MicroK8s has no such setting, but gives containerd its `--root` from a file of arguments.
pub(crate) fn microk8s(host: &Host) -> Vec<PathBuf> {
    let text = host.read("/var/snap/microk8s/current/args/containerd").unwrap_or_default();
    let root = flag(&shlex::split(&text).unwrap_or_default(), &["root"]).unwrap_or_default();
    absolute(root.trim_end_matches('/').strip_suffix("/containerd").map(String::from))
}

pub(crate) fn docker(host: &Host) -> Vec<PathBuf> {
    absolute(docker_data_root(host).unwrap_or_default())
}

pub(crate) fn snap_docker(host: &Host) -> Vec<PathBuf> {
    absolute(data_root_in(host, Path::new(SNAP_DOCKER_SETTINGS)).unwrap_or_default())
}

/// Only the caller's own settings count, so that no user can lead root to a store.
pub(crate) fn rootless_docker(host: &Host) -> Vec<PathBuf> {
    if host.0 != Path::new("/") {
        return Vec::new();
    }
    let Some(home) = std::env::home_dir() else { return Vec::new() };
    absolute(data_root_in(host, &home.join(".config/docker/daemon.json")).unwrap_or_default())
}

/// Whether `process` is the system's dockerd, and not snap's, a user's or a container's.
fn is_system_dockerd(process: &Process, host: &Host) -> bool {
    process.name() == "dockerd"
        && !process.is_in_container(host)
        && process.path_flag(&["exec-root"]).is_none_or(|folder| !folder.ends_with("snap.docker"))
        && process.id_maps().is_some() == Process::new(&host.0, 1).id_maps().is_some()
}

/// From a running dockerd's command line, or else from its unit's.
fn docker_data_root(host: &Host) -> Result<Option<String>, Unread> {
    let running = Process::all(host).find(|process| is_system_dockerd(process, host));
    let arguments = match running {
        Some(process) => process.arguments(),
        None => command(host, "docker"),
    };
    if let Some(folder) = flag(&arguments, &["data-root"]) {
        return Ok(Some(folder));
    }
    let file = flag(&arguments, &["config-file"]).unwrap_or("/etc/docker/daemon.json".into());
    data_root_in(host, Path::new(&file))
}

/// The `data-root` in the daemon.json `file`.
fn data_root_in(host: &Host, file: &Path) -> Result<Option<String>, Unread> {
    let text = host.read(file).unwrap_or_default();
    if text.trim().is_empty() {
        return Ok(None);
    }
    match serde_json::from_str::<serde_json::Value>(&text) {
        Ok(settings) => Ok(settings["data-root"].as_str().map(String::from)),
        Err(error) => Err(Unread {
            path: host.find(file).unwrap_or(file.into()),
            why: format!("it is not valid JSON: {error}"),
        }),
    }
}

fn absolute(folders: impl IntoIterator<Item = String>) -> Vec<PathBuf> {
    folders.into_iter().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    type Read = fn(&Host) -> Vec<PathBuf>;

    #[test]
    fn each_way_to_move_the_data_is_read() {
        let k3s: Read = |host| rancher(host, "k3s");
        let rke2: Read = |host| rancher(host, "rke2");
        let yaml =
            ("etc/rancher/k3s/config.yaml", "\u{feff}token: x\r\ndata-dir: \"/a\" # ssd\r\n");
        let unit = "etc/systemd/system/k3s.service";
        let installed = "ExecStart=/bin/k3s \\\n    server \\\n\t'--data-dir' \\\n\t'/b c' \\\n\n";
        let arguments = "var/snap/microk8s/current/args/containerd";
        type Files<'a> = &'a [(&'a str, &'a str)];
        let cases: [(Read, Files<'_>, &[&str]); 12] = [
            (k3s, &[(unit, "ExecStart=/bin/k3s server\n")], &[]),
            (k3s, &[yaml], &["/a"]),
            (rke2, &[yaml], &[]),
            (k3s, &[yaml, ("etc/rancher/k3s/config.yaml.d/1.yaml", "data-dir: /b")], &["/b"]),
            (k3s, &[yaml, ("etc/rancher/k3s/config.yaml.d/1.old", "data-dir: /b")], &["/a"]),
            (k3s, &[yaml, (unit, installed)], &["/b c"]),
            (k3s, &[yaml, ("etc/systemd/system/k3s.service.env", "K3S_DATA_DIR='/b'\n")], &["/b"]),
            (
                rke2,
                &[(
                    "etc/systemd/system/rke2-agent.service.d/a.conf",
                    "ExecStart=\nExecStart=r -d /b",
                )],
                &["/b"],
            ),
            (
                k0s,
                &[("etc/systemd/system/k0sworker.service", "ExecStart=k --data-dir=/k")],
                &["/k"],
            ),
            (microk8s, &[(arguments, "--root ${SNAP_COMMON}/var/lib/containerd\n")], &[]),
            (microk8s, &[(arguments, "--root /mnt/containerd\n--state /s\n")], &["/mnt"]),
            (docker, &[("etc/docker/daemon.json", r#"{"data-root": "/d"}"#)], &["/d"]),
        ];
        for (read, files, expected) in cases {
            let top = tempfile::tempdir().unwrap();
            for (name, text) in files {
                let file = top.path().join(name);
                std::fs::create_dir_all(file.parent().unwrap()).unwrap();
                std::fs::write(file, text).unwrap();
            }
            let expected: Vec<_> = expected.iter().map(PathBuf::from).collect();
            assert_eq!(read(&Host::new(Some(top.path()))), expected, "{files:?}");
        }
    }
}
