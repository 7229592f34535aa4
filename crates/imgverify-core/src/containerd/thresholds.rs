//! How full the kubelet lets the store's filesystem get before it deletes images or evicts pods.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use imgverify_engine::{
    fs::host::{Host, Unread},
    source::ImportTool,
};
use serde::Deserialize;

use super::{Containerd, data_dirs, pulls::kubelet};
use crate::host::{
    process::flag,
    space::{Amount, Space},
};

const DEFAULT_COLLECTION: u64 = 85;
const DEFAULT_EVICTION: &str =
    "imagefs.available<15%,nodefs.available<10%,imagefs.inodesFree<5%,nodefs.inodesFree<5%";
/// That of k3s and rke2.
const RANCHER_EVICTION: &str = "imagefs.available<5%,nodefs.available<5%";

/// By signal, such as `imagefs.available`, a percentage or a quantity.
type Eviction = BTreeMap<String, String>;

#[derive(Debug)]
pub(crate) struct Thresholds {
    /// In percent of the bytes. 100 turns it off.
    collection: u64,
    hard: Eviction,
    soft: Eviction,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Passed {
    Collection(u64),
    Eviction { signal: String, value: String },
}

/// The part of a KubeletConfiguration that counts here.
#[derive(Deserialize)]
struct File {
    #[serde(rename = "imageGCHighThresholdPercent")]
    collection: Option<u64>,
    #[serde(rename = "evictionHard")]
    hard: Option<Eviction>,
    #[serde(rename = "evictionSoft")]
    soft: Option<Eviction>,
}

impl Thresholds {
    /// With the files that could not be decoded. A store on a mounted disk gets the defaults.
    pub(crate) fn read(containerd: &Containerd) -> (Self, Vec<Unread>) {
        let host = &containerd.host;
        let rancher = match containerd.layout.and_then(|layout| layout.folder_importer()) {
            Some(ImportTool::K3s) => Some("k3s"),
            Some(ImportTool::Rke2) => Some("rke2"),
            _ => None,
        };
        let default = if rancher.is_some() { RANCHER_EVICTION } else { DEFAULT_EVICTION };
        if !containerd.sees_host() || containerd.unprivileged_owner.is_some() {
            return Self::of(host, &[], &[], default);
        }

        let arguments = match (kubelet::find(host), rancher) {
            (Some(process), _) => process.arguments(),
            (None, Some(program)) => data_dirs::kubelet_arguments(host, program),
            (None, None) => {
                let text = host.read("/var/snap/microk8s/current/args/kubelet").unwrap_or_default();
                shlex::split(&text).unwrap_or_default()
            }
        };
        let mut files = Vec::new();
        let mut folders = Vec::from_iter(flag(&arguments, &["config-dir"]).map(PathBuf::from));
        match flag(&arguments, &["config"]) {
            Some(file) => files.push(file.into()),
            None if rancher.is_none() => files.push("/var/lib/kubelet/config.yaml".into()),
            None => {}
        }
        if rancher.is_some() {
            folders.insert(
                0,
                containerd.on_host(&containerd.root).with_file_name("etc/kubelet.conf.d"),
            );
        }
        let drop_ins = folders.iter().flat_map(|folder| host.list(folder));
        files.extend(drop_ins.filter(|file| file.extension() == Some("conf".as_ref())));
        Self::of(host, &files, &arguments, default)
    }

    /// A later file wins over an earlier one, signal by signal, and a flag wins over all.
    fn of(
        host: &Host,
        files: &[PathBuf],
        arguments: &[String],
        default: &str,
    ) -> (Self, Vec<Unread>) {
        let (mut collection, mut hard, mut soft) = (None, None, Eviction::new());
        let mut unread = Vec::new();
        for path in files {
            match decode(host, path) {
                Ok(None) => {}
                Ok(Some(file)) => {
                    collection = file.collection.or(collection);
                    if let Some(signals) = file.hard {
                        hard.get_or_insert_with(Eviction::new).extend(signals);
                    }
                    soft.extend(file.soft.unwrap_or_default());
                }
                Err(why) => unread.push(Unread { path: path.clone(), why }),
            }
        }
        let given = |name| flag(arguments, &[name]);
        let thresholds = Self {
            collection: given("image-gc-high-threshold")
                .and_then(|percent| percent.parse().ok())
                .or(collection)
                .unwrap_or(DEFAULT_COLLECTION),
            hard: given("eviction-hard")
                .map(|list| signals(&list))
                .or(hard)
                .unwrap_or(signals(default)),
            soft: given("eviction-soft").map_or(soft, |list| signals(&list)),
        };
        (thresholds, unread)
    }

    /// That of collection, and the first one of eviction, as far as `space` is past them.
    pub(crate) fn passed(&self, space: &Space) -> Vec<Passed> {
        let mut passed = Vec::new();
        if self.collection < 100 && space.bytes.percent_used() >= self.collection {
            passed.push(Passed::Collection(self.collection));
        }
        let is_passed = |(signal, value): &(&String, &String)| {
            let amount = match signal.split_once('.') {
                Some(("imagefs" | "nodefs", "available")) => space.bytes,
                Some(("imagefs" | "nodefs", "inodesFree")) => space.inodes,
                _ => return false,
            };
            reserve(value, amount).is_some_and(|reserve| amount.is_below(reserve))
        };
        if let Some((signal, value)) = self.hard.iter().chain(&self.soft).find(is_passed) {
            passed.push(Passed::Eviction { signal: signal.clone(), value: value.clone() });
        }
        passed
    }
}

fn decode(host: &Host, path: &Path) -> Result<Option<File>, String> {
    let Some(text) = host.read(path) else { return Ok(None) };
    match serde_saphyr::from_multiple::<File>(&text) {
        Ok(documents) => Ok(documents.into_iter().next()),
        // The parser's own text shows the line, which may hold a secret.
        Err(error) => {
            Err(format!("line {} is not valid", error.location().map_or(1, |at| at.line())))
        }
    }
}

/// Reads `imagefs.available<5%,nodefs.available<1Gi`.
fn signals(list: &str) -> Eviction {
    let pairs = list.split(',').filter_map(|entry| entry.split_once('<'));
    pairs.map(|(signal, value)| (signal.trim().into(), value.trim().into())).collect()
}

/// How much of `amount` must stay free, by a percentage or a Kubernetes quantity.
fn reserve(value: &str, amount: Amount) -> Option<u64> {
    let number = value.trim_end_matches(|letter: char| letter.is_alphabetic() || letter == '%');
    let unit = match &value[number.len()..] {
        // It turns the signal off.
        "%" if number == "100" => return None,
        "%" => amount.all as f64 / 100.0,
        "" => 1.0,
        "k" => 1e3,
        "M" => 1e6,
        "G" => 1e9,
        "T" => 1e12,
        "Ki" => 1024.0,
        "Mi" => 1024f64.powi(2),
        "Gi" => 1024f64.powi(3),
        "Ti" => 1024f64.powi(4),
        _ => return None,
    };
    Some((number.parse::<f64>().ok()? * unit) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_and_flags_set_the_thresholds() {
        let lenient = "\u{feff}imageGCHighThresholdPercent: 95\r\nevictionHard:\r\n  memory.available: 1Gi\r\n";
        let json =
            r#"{"evictionHard": {"nodefs.available": "1.5Gi", "imagefs.available": "100%"}}"#;
        let soft = "evictionSoft:\n  imagefs.inodesFree: 600\n";
        let flags = ["--image-gc-high-threshold=100", "--eviction-hard", "imagefs.available<2%"];
        // The files, the flags, the free GiB of 100, and what is passed.
        let cases: [(&[&str], &[&str], u64, &str); 9] = [
            (&[], &[], 16, ""),
            (&[], &[], 15, "85"),
            (&[], &[], 14, "85 imagefs.available<15%"),
            (&[lenient], &[], 6, ""),
            (&[lenient, json], &[], 2, "95"),
            (&[lenient, json], &[], 1, "95 nodefs.available<1.5Gi"),
            (&[soft], &[], 50, "imagefs.inodesFree<600"),
            (&[lenient], &flags, 1, "imagefs.available<2%"),
            (&["evictionHard: ["], &[], 15, "85 unread"),
        ];
        for (texts, flags, free, expected) in cases {
            let top = tempfile::tempdir().unwrap();
            let mut files = Vec::new();
            for (number, text) in texts.iter().enumerate() {
                std::fs::write(top.path().join(number.to_string()), text).unwrap();
                files.push(PathBuf::from(format!("/{number}")));
            }
            let flags: Vec<_> = flags.iter().map(ToString::to_string).collect();
            let (thresholds, unread) =
                Thresholds::of(&Host::new(Some(top.path())), &files, &flags, DEFAULT_EVICTION);
            let bytes = Amount { free: free << 30, all: 100 << 30 };
            let space = Space { bytes, inodes: Amount { free: 500, all: 1000 } };
            let word = |passed| match passed {
                Passed::Collection(percent) => percent.to_string(),
                Passed::Eviction { signal, value } => format!("{signal}<{value}"),
            };
            let mut words: Vec<_> = thresholds.passed(&space).into_iter().map(word).collect();
            words.extend(unread.iter().map(|_| "unread".into()));
            assert_eq!(words.join(" "), expected, "{texts:?} {flags:?}");
        }
    }
}
