//! Makes small inventories for tests, through the same linking as a real one.

use std::{borrow::Cow, collections::HashMap, path::Path};

use imgverify_engine::{
    Digest, Platform,
    oci::image::{self, Blob, Descriptor, Store},
};
use serde_json::{Value, json};

use super::{
    Table,
    details::Details,
    ids::{ContainerId, ImageId, SnapshotId},
    link,
    model::{Image, Inventory},
    records::{
        BackendRecord, BlobRecord, CRI_NAMESPACE, ContainerRecord, ImageRecord, Namespace,
        SnapshotRecord,
    },
};
use crate::{
    containerd::{container, inventory::unlinked},
    snapshotter::Snapshotter,
};

const SNAPSHOTTER: &str = "overlayfs";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// A node with overlayfs and the namespace k8s.io. A layer is given as a word, whose hash is its diff ID.
#[derive(Default)]
pub(crate) struct Fixture {
    pub(crate) inventory: Inventory,
    images: Vec<Image>,
    /// The manifests, configs and layers of the images.
    pub(crate) blobs: Vec<String>,
}

struct Documents(HashMap<Digest, String>);

impl Store for Documents {
    fn claims(&self, digest: Digest) -> bool {
        self.0.contains_key(&digest)
    }

    fn document(&self, blob: &Blob) -> (Option<Cow<'_, [u8]>>, Option<image::Problem>) {
        (Some(self.0[&blob.digest].as_bytes().into()), None)
    }
}

pub(crate) fn diff_id(layer: &str) -> Digest {
    Digest::of(layer.as_bytes())
}

pub(crate) fn image_name(name: &str) -> String {
    format!("example.test/{name}:v1")
}

fn descriptor(media_type: &str, bytes: &str) -> Value {
    json!({"mediaType": media_type, "digest": Digest::of(bytes.as_bytes()), "size": bytes.len()})
}

impl Fixture {
    /// `app` has the layers `base` and `app`, and `sibling` only `base`. The pod `web` runs `app`.
    pub(crate) fn usual() -> Self {
        let mut fixture = Self::default();
        fixture.add_image("app", &["base", "app"]);
        fixture.add_image("sibling", &["base"]);
        fixture.add_container("web", 0, "app");
        fixture
    }

    pub(crate) fn namespace(&mut self) -> &mut Namespace {
        self.inventory.records.namespaces.entry(CRI_NAMESPACE.into()).or_default()
    }

    /// Adds an unpacked image with all its blobs.
    pub(crate) fn add_image(&mut self, name: &str, layers: &[&str]) {
        let platform = Platform::host();
        let diff_ids: Vec<_> = layers.iter().map(|layer| diff_id(layer)).collect();
        let config = json!({
            "comment": name, "os": platform.os(), "architecture": platform.architecture(),
            "rootfs": {"diff_ids": diff_ids},
        });
        let config = config.to_string();
        let tar = |layer: &&str| descriptor("application/vnd.oci.image.layer.v1.tar", layer);
        let manifest = json!({
            "config": descriptor("application/vnd.oci.image.config.v1+json", &config),
            "layers": layers.iter().map(tar).collect::<Vec<_>>(),
        });
        let manifest = manifest.to_string();
        let target = Descriptor::new(MANIFEST, diff_id(&manifest), manifest.len() as i64);
        self.blobs.extend([config.clone(), manifest.clone()]);
        self.blobs.extend(layers.iter().map(|layer| layer.to_string()));
        let documents = Documents([config, manifest].map(|own| (diff_id(&own), own)).into());
        let content = image::resolve(&documents, &target, &[platform]).unwrap().remove(0);

        let mut parent = String::new();
        for layer in &content.layers {
            self.add_snapshot(&layer.chain_id.to_string(), &parent);
            parent = layer.chain_id.to_string();
        }
        let record = ImageRecord { name: image_name(name), target, created: 0, is_pinned: false };
        let namespace = self.namespace();
        namespace.images.push(record.clone());
        for blob in content.blobs().chain(&content.documents) {
            namespace.content.insert(blob.digest, BlobRecord { size: blob.size, diff_id: None });
        }
        self.images.push(Image {
            namespace: CRI_NAMESPACE.into(),
            records: vec![record],
            content,
            bad_documents: Vec::new(),
            chains: Table::default(),
            containers: Vec::new(),
        });
    }

    fn add_snapshot(&mut self, key: &str, parent: &str) {
        let record = SnapshotRecord { backend_key: key.into(), parent: parent.into() };
        self.namespace()
            .snapshots
            .entry(SNAPSHOTTER.into())
            .or_default()
            .insert(key.into(), record.into());
        let database = self.inventory.records.backends.entry(SNAPSHOTTER.into()).or_default();
        database.last_id += 1;
        let backend = BackendRecord {
            id: database.last_id,
            committed: true,
            parent: parent.into(),
            bytes: 40960,
            inodes: 5,
            created: 0,
        };
        database.snapshots.entry(key.into()).or_insert(backend.into());
    }

    /// Adds one attempt of the container `main` in the pod `default/POD`.
    pub(crate) fn add_container(&mut self, pod: &str, attempt: u64, image: &str) {
        let name = image_name(image);
        let image = &self.images.iter().find(|own| own.records[0].name == name).unwrap().content;
        let (image_id, top) = (image.id, image.layers.last().unwrap().chain_id);
        let id = format!("{pod}-{attempt}");
        self.add_snapshot(&id, &top.to_string());
        let labels = [
            ("pod.name", pod),
            ("pod.uid", pod),
            ("pod.namespace", "default"),
            ("container.name", "main"),
        ];
        let label = |name: &str| {
            let (_, value) =
                labels.iter().find(|(key, _)| name == format!("io.kubernetes.{key}"))?;
            Some(value.to_string())
        };
        let cri = json!({"Metadata": {"ImageRef": image_id, "Config": {"metadata": {"attempt": attempt}}}});
        self.namespace().containers.push(ContainerRecord {
            id: id.clone(),
            image: name,
            snapshotter: SNAPSHOTTER.into(),
            snapshot_key: id.clone(),
            label: container::label(CRI_NAMESPACE, &id, label),
            cri_kind: None,
            runtime: String::new(),
            spec: [].into(),
            cri: cri.to_string().into(),
            docker: None,
            created: attempt.into(),
        });
    }

    pub(crate) fn link(self) -> Inventory {
        let Self { mut inventory, images, .. } = self;
        inventory.scope.namespaces.insert(CRI_NAMESPACE.into());
        let root = Some("/snapshotter".into());
        inventory.snapshotters.push(Snapshotter { root, ..Snapshotter::named(SNAPSHOTTER) });
        link::add_images(&mut inventory, images);
        let mut containers = Vec::new();
        for record in &inventory.namespace(CRI_NAMESPACE).containers {
            let details = Details::read(Path::new("/nonexistent"), record);
            containers.push(unlinked(&inventory, CRI_NAMESPACE, record, details));
        }
        link::add_containers(&mut inventory, containers, false);
        inventory
    }
}

impl Inventory {
    pub(crate) fn image_named(&self, name: &str) -> ImageId {
        self.images.iter().find(|(_, own)| own.records[0].name == image_name(name)).unwrap().0
    }

    pub(crate) fn snapshot_of_layer(&self, layer: &str) -> SnapshotId {
        self.snapshots.iter().find(|(_, own)| own.diff_id == diff_id(layer)).unwrap().0
    }

    /// `id` is `POD-ATTEMPT`.
    pub(crate) fn container_named(&self, id: &str) -> ContainerId {
        self.containers.iter().find(|(_, own)| own.id == id).unwrap().0
    }
}
