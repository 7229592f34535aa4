//! Container records as CRI leaves them, for tests that have no kubelet.

use containerd_client::services::v1::{
    GetContainerRequest, UpdateContainerRequest, containers_client::ContainersClient,
};
use serde_json::{Value, json};

use crate::{Image, Node, archive::save, node::unique};

fn request<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("containerd-namespace", "k8s.io".parse().unwrap());
    request
}

impl Node {
    /// Creates one attempt of the container `main` in the pod `default/POD`, with `status` as its status file.
    pub fn pod_container(
        &self,
        pod: &str,
        attempt: u32,
        image: &Image,
        options: &[&str],
        status: Value,
    ) {
        let id = unique();
        let labels = [
            ("pod.name", pod),
            ("pod.uid", pod),
            ("pod.namespace", "default"),
            ("container.name", "main"),
        ];
        let labels = labels.map(|(name, value)| format!("--label=io.kubernetes.{name}={value}"));
        let options: Vec<_> =
            labels.iter().map(String::as_str).chain(options.iter().copied()).collect();
        self.container(&["containers", "create"], &options, image, &id, &[]).success();
        save(
            self.root.join("io.containerd.grpc.v1.cri/containers").join(&id),
            "status",
            status.to_string(),
        );

        let metadata = json!({"Version": "v1", "Metadata": {"ImageRef": image.id(), "Config": {"metadata": {"attempt": attempt}}}});
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
            async {
                let mut client = ContainersClient::new(
                    tonic::transport::Endpoint::from_shared(format!(
                        "unix://{}",
                        self.socket.display()
                    ))
                    .unwrap()
                    .connect_lazy(),
                );
                let mut container = client
                    .get(request(GetContainerRequest { id }))
                    .await
                    .unwrap()
                    .into_inner()
                    .container
                    .unwrap();
                let extension = container
                    .extensions
                    .entry("io.cri-containerd.container.metadata".into())
                    .or_default();
                (extension.type_url, extension.value) = (
                    "github.com/containerd/cri/pkg/store/container/Metadata".into(),
                    metadata.to_string().into(),
                );
                client
                    .update(request(UpdateContainerRequest {
                        container: Some(container),
                        update_mask: None,
                    }))
                    .await
                    .unwrap();
            },
        );
    }
}
