//! What concerns the node as a whole: its databases, its sandbox image and its host.

use super::Scan;
use crate::{
    Code, Severity, name,
    node::{
        containerd::records::{CRI_NAMESPACE, Health},
        host::checks,
        snapshotter,
    },
    report::{self, Draft},
    text,
};

/// By containerd's version, the tag of the `registry.k8s.io/pause` image that it uses by default.
const DEFAULT_PAUSE: [(&str, &str); 6] = [
    ("1.6.", "3.6"),
    ("1.7.", "3.8"),
    ("2.0.", "3.10"),
    ("2.1.", "3.10"),
    ("2.2.", "3.10.1"),
    ("2.3.", "3.10.2"),
];

impl Scan<'_> {
    pub(super) fn check_surroundings(&mut self) {
        let everything = 0..self.instances.len();
        corruption(&self.records.health)
            .into_iter()
            .for_each(|draft| self.claim(draft, everything.clone()));
        for index in 0..self.snapshotters.len() {
            let Some(backend) = self.records.backends.get(&self.snapshotters[index].name) else {
                continue;
            };
            let unreachable = self
                .snapshots
                .iter()
                .filter(|snapshot| snapshot.snapshotter == index && snapshot.backend.is_none());
            let users: Vec<_> = unreachable.flat_map(|snapshot| snapshot.users.clone()).collect();
            corruption(&backend.health)
                .into_iter()
                .for_each(|draft| self.claim(draft, users.clone()));
        }
        self.check_choice().into_iter().for_each(|draft| self.claim(draft, everything.clone()));

        let mut drafts: Vec<_> = self.check_sandbox_image().into_iter().collect();
        if self.containerd.sees_host() {
            let (host, root) = (&self.containerd.host, &self.containerd.root);
            drafts.extend(self.check_selinux());
            drafts.extend(
                checks::cgroup_controllers(host, self.containerd.idmap.as_ref().map(|_| &**root))
                    .filter(|_| self.runs_kubernetes()),
            );
            drafts.extend(checks::disk_low(root));
            for snapshotter in &self.snapshotters {
                let Some(folder) = &snapshotter.root else { continue };
                drafts.extend(checks::disk_low(folder));
                drafts.extend(
                    checks::backing_filesystem(folder)
                        .filter(|_| snapshotter.format.kernel_overlay),
                );
            }
        }
        drafts.into_iter().for_each(|draft| self.claim(draft, []));
    }

    /// A run must not pass because it was pointed at a snapshotter that nothing uses.
    fn check_choice(&self) -> Option<Draft> {
        let (chosen, counts) = (
            self.settings.snapshotter.name.as_deref()?,
            snapshotter::snapshot_counts(&self.records, &self.namespaces),
        );
        let others = text::some_of(counts.keys(), 8);
        (!counts.is_empty() && !counts.contains_key(chosen)).then(|| {
            Draft::new(
                Code::Unverified,
                format!("no snapshot was compared: {chosen} holds none, while {others} does"),
            )
            .fix("leave out --snapshotter, or name the one in use")
        })
    }

    fn runs_kubernetes(&self) -> bool {
        self.records.namespaces.contains_key(CRI_NAMESPACE)
            || self.containerd.layout.is_some_and(|layout| layout.kubernetes)
    }

    /// The sandbox image, if CRI is in use. Its plugin also runs on hosts that never see a pod.
    fn sandbox_image(&self) -> Option<String> {
        let cri = self.records.namespaces.get(CRI_NAMESPACE);
        let containers = || cri.into_iter().flat_map(|namespace| &namespace.containers);
        let kind = |wanted: &'static str| {
            containers().filter(move |record| {
                record
                    .labels
                    .get("io.cri-containerd.kind")
                    .is_some_and(|kind| kind.contains(wanted))
            })
        };
        let enabled = self.containerd.daemon.is_none()
            || self.containerd.about.plugin("io.containerd.grpc.v1", "cri").is_some();
        let configured = self.containerd.config.sandbox_image().filter(|_| self.runs_kubernetes());
        let observed = || {
            kind("sandbox")
                .max_by_key(|record| record.created)
                .map(|record| record.image.clone())
                .filter(|name| !name.is_empty())
        };
        let default = || {
            let in_use = kind("").next().is_some()
                || (cri.is_some() && self.containerd.host.find("/var/lib/kubelet").is_some());
            let tag = DEFAULT_PAUSE
                .iter()
                .find(|(version, _)| self.containerd.about.version.starts_with(version) && in_use)?
                .1;
            Some(format!("registry.k8s.io/pause:{tag}"))
        };
        configured
            .map(String::from)
            .or_else(observed)
            .or_else(default)
            .filter(|_| enabled)
            .map(|name| name::normalise(&name))
    }

    pub(super) fn is_sandbox_image(&self, index: usize) -> bool {
        let names = self.instances[index].names();
        let pause = |name: &String| {
            name::Reference::parse(name).is_some_and(|name| {
                name.repository.ends_with("/pause") || name.repository.ends_with("/mirrored-pause")
            })
        };
        names.iter().any(pause)
            || self.sandbox_image().is_some_and(|sandbox| names.contains(&sandbox))
    }

    fn check_sandbox_image(&self) -> Option<Draft> {
        let asked = self.settings.images.is_empty()
            && (self.settings.namespaces.is_empty() || self.namespaces.contains(CRI_NAMESPACE));
        let (wanted, present) = (
            self.sandbox_image().filter(|_| asked && self.records.health.is_whole())?,
            self.names_in(Some(CRI_NAMESPACE)),
        );
        let mut draft = Draft::new(
            Code::SandboxImageMissing,
            format!("the sandbox image {wanted} is not present"),
        )
        .expected(&wanted)
        .symptom(format!("failed to get sandbox image {wanted:?}"))
        .fix("import it, and label it io.cri-containerd.pinned=pinned so that kubelet keeps it");
        draft.0.found = report::image_missing(&wanted, &present).0.found;
        (!present.contains(&wanted)).then_some(draft)
    }

    fn check_selinux(&self) -> Option<Draft> {
        let folders = self.snapshots.iter().filter_map(|snapshot| snapshot.files.as_ref());
        let mut folders = folders
            .filter(|_| self.containerd.idmap.is_none())
            .take(if checks::selinux_enforcing(&self.containerd.host) { usize::MAX } else { 0 });
        let (folder, found) = folders
            .find_map(|folder| Some((folder.locate(b"")?, checks::wrong_selinux_type(folder)?)))?;
        Some(
            Draft::new(
                Code::SelinuxLabel,
                format!("SELinux is enforcing, and snapshot files are labelled {found}"),
            )
            .location(folder)
            .expected("container_file_t, container_ro_file_t or container_share_t")
            .found(found)
            .symptom(
                "sandboxes die at once; runc says lstat /proc/N/ns/ipc: no such file or directory",
            )
            .fix(format!(
                "install the k3s-selinux or container-selinux policy, then restorecon -R {}",
                text::shell(self.containerd.root.display())
            )),
        )
    }
}

fn corruption(health: &Health) -> Option<Draft> {
    let first = health.damage.iter().min_by_key(|damage| damage.survivable)?;
    let file = health.path.file_name().unwrap_or_default().to_string_lossy();
    let state = if health.absent {
        "is gone".into()
    } else {
        format!("is damaged: page {} {}", first.page, first.why)
    };
    let mut draft = Draft::new(Code::MetadataCorrupt, format!("{file} {state}"))
        .location(health.path.display());
    if health.damage.len() > 1 && !health.absent {
        draft = draft.found(format!(
            "damaged pages: {}",
            text::some_of(health.damage.iter().map(|damage| damage.page), 20)
        ));
    }
    Some(match health.is_whole() {
        true => draft.severity(Severity::Warning).cause("the other meta page serves, so at most the last transaction is lost").fix("check the disk; containerd's next write mends the page"),
        false => draft
            .symptom("containerd panics, or has forgotten its images")
            .fix("stop containerd, move its root aside, start it, and import the images again; imgverify repair lists the steps"),
    })
}
