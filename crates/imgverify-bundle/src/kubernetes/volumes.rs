//! What kubelet and CRI mount into a container, and what is known of each volume.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use imgverify_engine::fs::path;
use imgverify_start::{Meter, Mount, Purpose, Source, Volume, VolumeFile};
use serde_json::Value;

use super::{
    objects::{self, Objects},
    value::{containers_of, flag, id, items, scalar},
};

const TOKEN_PATH: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// Where the webhook of Vault's agent mounts files that scripts source. No manifest shows that mount.
const INJECTED_SECRETS: &str = "/vault/secrets";
const RUNTIME_FILES: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf"];
/// The volumes that kubelet writes itself, and always mounts read-only.
const WRITTEN_BY_KUBELET: [&str; 4] = ["configMap", "secret", "projected", "downwardAPI"];
const DEFAULT_MODE: u32 = 0o644;

/// The volumes of one pod.
pub struct Volumes<'a> {
    pub pod: &'a Value,
    pub objects: &'a Objects<'a>,
    pub namespace: Option<&'a str>,
    /// Whether the spec is final, so that no operator adds to it.
    pub complete: bool,
}

fn mount_path(mount: &Value) -> String {
    path::show(&path::rooted(scalar(&mount["mountPath"]).unwrap_or_default().as_bytes()))
}

/// The bytes of `key` in a ConfigMap or a Secret.
fn contents(object: &Value, key: &str) -> Option<Arc<[u8]>> {
    let (plain, encoded) =
        if object["kind"] == "Secret" { ("stringData", "data") } else { ("data", "binaryData") };
    match scalar(&object[plain][key]) {
        Some(text) => Some(text.into_bytes().into()),
        None => Some(BASE64_STANDARD.decode(object[encoded][key].as_str()?.trim()).ok()?.into()),
    }
}

/// The cost, in bytes, of copying `value`.
fn weight(value: &Value) -> usize {
    match value {
        Value::String(text) => 16 + text.len() / 16,
        Value::Array(items) => 16 + items.iter().map(weight).sum::<usize>(),
        Value::Object(fields) => {
            16 + fields.iter().map(|(name, value)| name.len() + weight(value)).sum::<usize>()
        }
        _ => 16,
    }
}

impl Volumes<'_> {
    /// Charges for [`Self::mounts`], and says whether that is within the budget.
    pub fn afford(&self, container: &Value, meter: &Meter<'_>) -> bool {
        let volumes = items(&self.pod["volumes"]);
        for mount in items(&container["volumeMounts"]) {
            // Each mount is held against all volumes and all other mounts of the pod.
            let mut cost = 4 * volumes.len();
            for others in containers_of(self.pod).map(|container| items(&container["volumeMounts"]))
            {
                let same = others.iter().filter(|other| other["name"] == mount["name"]).count();
                let paths = others.iter().map(|other| weight(&other["mountPath"]));
                cost += 16 + (1 + same) * paths.sum::<usize>();
            }
            if !meter.spend_bytes(cost) {
                return false;
            }
            let Some(volume) = volumes.iter().find(|volume| volume["name"] == mount["name"]) else {
                continue;
            };
            for source in items(&volume["projected"]["sources"]).iter().chain([volume]) {
                for kind in ["configMap", "secret", "downwardAPI"] {
                    let source = &source[kind];
                    let object = self.object_of(kind, source).unwrap_or(&Value::Null);
                    let of_items = items(&source["items"]).iter().map(|item| {
                        let key = item["key"].as_str().unwrap_or_default();
                        objects::DATA_FIELDS
                            .iter()
                            .map(|map| weight(&object[map][key]))
                            .sum::<usize>()
                    });
                    let reads = 1 + if source["optional"].is_null() { 0 } else { of_items.len() };
                    if !meter.spend_bytes(
                        weight(source) + reads * weight(object) + of_items.sum::<usize>(),
                    ) {
                        return false;
                    }
                }
            }
        }
        true
    }

    /// The mounts of `container`, in the order in which runc makes them.
    pub fn mounts(&self, container: &Value) -> Vec<Mount> {
        let mut mounts = Vec::new();
        for mount in
            items(&container["volumeMounts"]).iter().filter(|mount| !mount["mountPath"].is_null())
        {
            let volume =
                items(&self.pod["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
            let volume = volume.unwrap_or(&Value::Null);
            let mut made =
                Mount::new(&mount_path(mount), self.source(volume, mount), Purpose::Volume);
            made.read_only = flag(&mount["readOnly"]) == Some(true)
                || WRITTEN_BY_KUBELET.iter().any(|kind| volume[kind].is_object());
            mounts.push(made);
        }

        let mut added: Vec<_> = RUNTIME_FILES
            .iter()
            .map(|file| Mount::new(file, Source::File, Purpose::Runtime))
            .collect();
        added
            .extend(self.token().map(|purpose| Mount::new(TOKEN_PATH, Source::Directory, purpose)));
        added.push(Mount::unknown(INJECTED_SECRETS));
        added.retain(|mount| mounts.iter().all(|own| own.destination != mount.destination));
        mounts.extend(added);
        // CRI sorts by depth, so that a mount comes after those above it.
        mounts.sort_by_key(|mount| mount.destination.matches('/').count());
        mounts
    }

    /// Whether admission adds the service account's token.
    fn token(&self) -> Option<Purpose> {
        let name = scalar(&self.pod["serviceAccountName"]).or(scalar(&self.pod["serviceAccount"]));
        let name = name.filter(|name| !name.is_empty()).unwrap_or("default".into());
        let account = self.objects.get("ServiceAccount", self.namespace, &name);
        let of_account = account.and_then(|account| flag(&account["automountServiceAccountToken"]));
        match flag(&self.pod["automountServiceAccountToken"]).or(of_account) {
            Some(false) => None,
            None if !self.complete || (account.is_none() && name != "default") => {
                Some(Purpose::LikelyToken)
            }
            _ => Some(Purpose::Token),
        }
    }

    fn source(&self, volume: &Value, mount: &Value) -> Source {
        let sub_path = scalar(&mount["subPath"]).unwrap_or_default();
        let is_whole = sub_path.is_empty() && mount["subPathExpr"].is_null();
        if volume.is_null() || !mount["subPathExpr"].is_null() {
            return Source::Unknown;
        }
        if let Some(kind) = WRITTEN_BY_KUBELET.iter().find(|kind| volume[kind].is_object()) {
            let directories = self.nested_mount_points(&volume["name"]);
            return match self.files(kind, &volume[kind]) {
                Some(files) if is_whole => Source::Known(Volume::of_files(files, &directories)),
                Some(files) => Source::Known(part_of(files, &sub_path)),
                None if is_whole
                    && *kind != "projected"
                    && items(&volume[kind]["items"]).is_empty() =>
                {
                    Source::Known(Volume::of_unknown_files(&directories))
                }
                None if is_whole => Source::Directory,
                None => Source::Unknown,
            };
        }
        if self.stays_empty(volume) {
            return Source::Known(Volume::empty());
        }
        match volume["hostPath"]["type"].as_str() {
            _ if !is_whole => Source::Unknown,
            Some("Directory" | "DirectoryOrCreate") => Source::Directory,
            Some("File" | "FileOrCreate" | "Socket" | "CharDevice" | "BlockDevice") => Source::File,
            _ if volume["hostPath"].is_object() => Source::Unknown,
            _ => Source::Directory,
        }
    }

    /// Whether `volume` is an `emptyDir` that is mounted only once, so that nothing else fills it.
    fn stays_empty(&self, volume: &Value) -> bool {
        let mounts =
            containers_of(self.pod).flat_map(|container| items(&container["volumeMounts"]));
        self.complete
            && volume["emptyDir"].is_object()
            && mounts.filter(|mount| mount["name"] == volume["name"]).count() == 1
    }

    /// kubelet makes a folder in the volume `name` for each mount whose path, as it is written, lies below.
    fn nested_mount_points(&self, name: &Value) -> Vec<String> {
        let mut points = Vec::new();
        for container in containers_of(self.pod) {
            let mounts = items(&container["volumeMounts"]);
            let mut paths: Vec<String> = mounts.iter().map(mount_path).collect();
            paths.extend(self.token().map(|_| TOKEN_PATH.to_owned()));
            for own in mounts.iter().filter(|mount| mount["name"] == *name) {
                let top = mount_path(own) + "/";
                points.extend(
                    paths.iter().filter_map(|path| Some(path.strip_prefix(&top)?.to_owned())),
                );
            }
        }
        points
    }

    /// The files of a volume of `kind` that kubelet writes, if all their names are known.
    fn files(&self, kind: &str, volume: &Value) -> Option<BTreeMap<String, VolumeFile>> {
        let mut files = BTreeMap::new();
        let default_mode = id(&volume["defaultMode"]).unwrap_or(DEFAULT_MODE);
        if kind != "projected" {
            self.add_files(kind, volume, default_mode, &mut files)?;
        }
        for source in items(&volume["sources"]) {
            let (kind, source) = source.as_object()?.iter().next()?;
            self.add_files(kind, source, default_mode, &mut files)?;
        }
        Some(files)
    }

    /// The ConfigMap or the Secret that a volume's `source` of this `kind` names.
    fn object_of(&self, kind: &str, source: &Value) -> Option<&Value> {
        let name = source["name"].as_str().or(source["secretName"].as_str()).unwrap_or_default();
        match kind {
            "configMap" => self.objects.get("ConfigMap", self.namespace, name),
            "secret" => self.objects.get("Secret", self.namespace, name),
            _ => None,
        }
    }

    fn add_files(
        &self,
        kind: &str,
        source: &Value,
        default_mode: u32,
        files: &mut BTreeMap<String, VolumeFile>,
    ) -> Option<()> {
        if !["configMap", "secret", "downwardAPI"].contains(&kind) {
            return None;
        }
        let object = self.object_of(kind, source);
        let group = id(&self.pod["securityContext"]["fsGroup"]);
        let mut add = |path: String, key: &str, mode: u32| {
            // With fsGroup, kubelet lets that group read every file.
            let mode = if group.is_some() { mode | 0o440 } else { mode };
            let contents = object.and_then(|object| contents(object, key));
            let (mode, gid) = (mode & 0o777, group.unwrap_or(0));
            files.insert(path, VolumeFile { mode, gid, contents, is_secret: kind == "secret" });
        };
        let chosen = items(&source["items"]);
        for item in chosen {
            let key = item["key"].as_str().unwrap_or_default();
            if flag(&source["optional"]) == Some(true) && !objects::keys(object?).contains(&key) {
                continue;
            }
            add(scalar(&item["path"])?, key, id(&item["mode"]).unwrap_or(default_mode));
        }
        if chosen.is_empty() {
            // An object with no key is a placeholder that something in the cluster fills.
            let keys = Some(objects::keys(object?)).filter(|keys| !keys.is_empty())?;
            keys.into_iter().for_each(|key| add(key.to_owned(), key, default_mode));
        }
        Some(())
    }
}

/// What `subPath` selects. For a name that is not there, kubelet makes an empty folder.
fn part_of(mut files: BTreeMap<String, VolumeFile>, sub_path: &str) -> Volume {
    let sub_path = String::from_utf8_lossy(&path::clean(sub_path.as_bytes())).into_owned();
    if let Some(file) = files.remove(&sub_path) {
        return Volume::of_file(file);
    }
    let top = if sub_path == "." { String::new() } else { sub_path + "/" };
    let below = files
        .into_iter()
        .filter_map(|(path, file)| Some((path.strip_prefix(&top)?.to_owned(), file)));
    Volume::of_files(below, &[])
}
