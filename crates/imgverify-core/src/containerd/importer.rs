//! What imports archives on a node, and where their images go.

use imgverify_engine::source::ImportTool;

use super::{Containerd, docker, rebuild::Survey, release::Release};
use crate::inventory::records::CRI_NAMESPACE;

impl Containerd {
    pub(crate) fn import_tool(&self, namespace: &str) -> ImportTool {
        let release = self.release().unwrap_or_else(|| Release::of_store(&self.root));
        match self.layout.and_then(|layout| layout.folder_importer()) {
            Some(tool) if namespace == CRI_NAMESPACE => tool,
            _ if docker::owns(namespace) => ImportTool::Docker,
            _ if release >= Release(2, 0, 0) => ImportTool::Ctr2,
            _ => ImportTool::Ctr,
        }
    }
}

impl Survey {
    /// That of Kubernetes if it is in use, and else the one with the most images.
    pub(crate) fn import_namespace(&self, containerd: &Containerd) -> String {
        let namespaces = self.meta().bucket("v1");
        let has_kubelet =
            containerd.sees_host() && containerd.host.find("/var/lib/kubelet").is_some();
        if namespaces.get(CRI_NAMESPACE).is_some()
            || containerd.layout.is_some_and(|layout| layout.kubernetes)
            || (namespaces.buckets.is_empty() && has_kubelet)
        {
            return CRI_NAMESPACE.into();
        }
        let fullest =
            namespaces.children().max_by_key(|(_, own)| own.bucket("images").buckets.len());
        fullest.map_or("default".into(), |(name, _)| name)
    }

    /// CRI's if its config names one, and else the one with the most snapshots in `namespace`.
    pub(crate) fn import_snapshotter(
        &self,
        containerd: &Containerd,
        namespace: &str,
    ) -> Option<String> {
        let namespaces = self.meta().bucket("v1");
        if let Some(name) = containerd.config.cri_snapshotter()
            && (namespace == CRI_NAMESPACE || namespaces.buckets.is_empty())
        {
            return Some(name.into());
        }
        let used = namespaces.bucket(namespace).bucket("snapshots").children();
        let used = used.filter(|(_, records)| !records.buckets.is_empty());
        used.max_by_key(|(_, records)| records.buckets.len()).map(|(name, _)| name)
    }
}
