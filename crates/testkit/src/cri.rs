//! Records as CRI leaves them, for tests that have no kubelet.

use containerd_client::{
    events::SnapshotCommit,
    services::v1::{
        AddResourceRequest, GetContainerRequest, PublishRequest, Resource, UpdateContainerRequest,
        WriteAction, WriteContentRequest,
        containers_client::ContainersClient,
        content_client::ContentClient,
        events_client::EventsClient,
        leases_client::LeasesClient,
        sandbox::{StoreCreateRequest, store_client::StoreClient},
    },
    types::{Sandbox, sandbox},
};
use serde_json::{Value, json};
use tonic::transport::{Channel, Endpoint};

use crate::{Image, Node, archive::save, node::unique};

fn request<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("containerd-namespace", "k8s.io".parse().unwrap());
    request
}

impl Node {
    fn call<T>(&self, call: impl AsyncFnOnce(Channel) -> T) -> T {
        let address = format!("unix://{}", self.socket.display());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime
            .block_on(async { call(Endpoint::from_shared(address).unwrap().connect_lazy()).await })
    }

    /// Creates a record as CRI does for a `container` or a `sandbox`, with `name` as CRI's name.
    pub fn cri_record(&self, kind: &str, id: &str, name: &str, image: &Image) {
        let label = format!("--label=io.cri-containerd.kind={kind}");
        self.container(&["containers", "create"], &[&label], image, id, &[]).success();
        let config = json!({"metadata": {"name": name}, "linux": {"security_context": {}}});
        self.set_metadata(kind, id, json!({"ID": id, "Name": name, "Config": config}));
    }

    /// Adds a record with no metadata to the sandbox store, as a creation that was cut off does.
    pub fn bare_sandbox(&self, id: &str) {
        let runtime =
            Some(sandbox::Runtime { name: "io.containerd.runc.v2".into(), options: None });
        let sandbox = Sandbox {
            sandbox_id: id.into(),
            runtime,
            sandboxer: "podsandbox".into(),
            ..Sandbox::default()
        };
        let message = StoreCreateRequest { sandbox: Some(sandbox) };
        self.call(async |channel| StoreClient::new(channel).create(request(message)).await)
            .unwrap();
    }

    /// Begins to write a layer as a pull does, and breaks off after `bytes`.
    pub fn unfinished_download(&self, digest: &str, total: usize, bytes: &[u8]) {
        self.ctr(&["leases", "create", "--id", "pull"]).success();
        let write = WriteContentRequest {
            action: WriteAction::Write.into(),
            r#ref: format!("layer-{digest}"),
            total: total as i64,
            expected: digest.into(),
            data: bytes.into(),
            ..WriteContentRequest::default()
        };
        self.call(async |channel| {
            let mut request = request(tonic::codegen::tokio_stream::once(write));
            request.metadata_mut().insert("containerd-lease", "pull".parse().unwrap());
            let mut answers =
                ContentClient::new(channel).write(request).await.unwrap().into_inner();
            while answers.message().await.unwrap().is_some() {}
        });
    }

    /// Has the daemon send out `count` events of commits, as fast as it can.
    pub fn publish_commits(&self, count: usize) {
        self.call(async |channel| {
            let mut client = EventsClient::new(channel);
            for number in 0..count {
                let name = crate::image::digest(number.to_string());
                let commit = SnapshotCommit { name, ..SnapshotCommit::default() };
                let event = Some(containerd_client::to_any(&commit));
                let message = PublishRequest { topic: "/snapshot/commit".into(), event };
                client.publish(request(message)).await.unwrap();
            }
        });
    }

    /// Lets a lease keep a resource of the type `kind`, such as `content` or `snapshots/native`.
    pub fn add_to_lease(&self, lease: &str, kind: &str, id: &str) {
        let resource = Some(Resource { id: id.into(), r#type: kind.into() });
        let message = AddResourceRequest { id: lease.into(), resource };
        self.call(async |channel| LeasesClient::new(channel).add_resource(request(message)).await)
            .unwrap();
    }

    fn set_metadata(&self, kind: &str, id: &str, metadata: Value) {
        self.call(async |channel| {
            let mut client = ContainersClient::new(channel);
            let found = client.get(request(GetContainerRequest { id: id.into() })).await;
            let mut container = found.unwrap().into_inner().container.unwrap();
            let extension = container
                .extensions
                .entry(format!("io.cri-containerd.{kind}.metadata"))
                .or_default();
            extension.type_url = format!("github.com/containerd/cri/pkg/store/{kind}/Metadata");
            extension.value = json!({"Version": "v1", "Metadata": metadata}).to_string().into();
            let update = UpdateContainerRequest { container: Some(container), update_mask: None };
            client.update(request(update)).await.unwrap();
        });
    }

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

        let config = json!({"metadata": {"attempt": attempt}});
        self.set_metadata("container", &id, json!({"ImageRef": image.id(), "Config": config}));
    }
}
