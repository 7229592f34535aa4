//! The calls made to a running containerd.

mod subscribe;

use std::{
    collections::{BTreeMap, HashMap},
    future::Future,
    path::{Path, PathBuf},
    time::Duration,
};

use containerd_client::{
    services::v1::{self as api, snapshots},
    types,
};
use imgverify_engine::{
    Platform, Result,
    oci::image::Descriptor,
    run::{error, parallel},
};
use tonic::{Request, Response, Status, transport::Channel};

use super::{
    api::{Introspection, Mount, Plugin},
    container,
    gc::EXPIRY_LABEL,
    records::{CRI_METADATA, PINNED_LABEL, UNCOMPRESSED_LABEL},
};
use crate::inventory::records::{BlobRecord, ContainerRecord, ImageRecord, Namespace, Time};

/// A healthy daemon answers each of these calls in milliseconds.
const TIMEOUT: Duration = Duration::from_secs(15);
/// A collection deletes files, and may have many gigabytes of them.
const COLLECTION_TIMEOUT: Duration = Duration::from_secs(900);
/// The default of 4 MiB is a few hundred container specs.
const REPLY_SIZE: usize = 1 << 30;

pub(crate) struct Daemon {
    address: PathBuf,
    channel: Channel,
    runtime: tokio::runtime::Runtime,
}

macro_rules! client {
    ($daemon:expr, $client:ty) => {
        <$client>::new($daemon.channel.clone()).max_decoding_message_size(REPLY_SIZE)
    };
}

fn request<T>(namespace: &str, message: T) -> Request<T> {
    let mut request = Request::new(message);
    // containerd only has namespaces whose names are valid in a header.
    if let Ok(value) = namespace.parse() {
        request.metadata_mut().insert("containerd-namespace", value);
    }
    request
}

fn leased_request<T>(namespace: &str, lease: &str, message: T) -> Result<Request<T>> {
    let mut request = request(namespace, message);
    let lease = lease.parse().map_err(|_| error::input(lease, "not a lease name"))?;
    request.metadata_mut().insert("containerd-lease", lease);
    Ok(request)
}

fn time(seconds: i64, nanoseconds: i32) -> Time {
    Time::from(seconds) * 1_000_000_000 + Time::from(nanoseconds)
}

fn mounts(mounts: Vec<types::Mount>) -> Vec<Mount> {
    mounts
        .into_iter()
        .map(|mount| Mount { kind: mount.r#type, source: mount.source, options: mount.options })
        .collect()
}

fn plugin(plugin: api::Plugin) -> Plugin {
    let platform = |own: &types::Platform| Platform::new(&own.os, &own.architecture, &own.variant);
    let platforms = plugin.platforms.iter().map(platform).collect();
    Plugin { kind: plugin.r#type, id: plugin.id, exports: plugin.exports, platforms }
}

impl Daemon {
    pub(crate) fn connect(address: &Path) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(parallel::internal)?;
        let endpoint =
            tonic::transport::Endpoint::from_shared(format!("unix://{}", address.display()));
        let endpoint = endpoint.map_err(|_| {
            imgverify_engine::run::error::input(address.display(), "not a socket path")
        })?;
        let channel = runtime.block_on(async { endpoint.connect_lazy() });
        Ok(Self { address: address.into(), channel, runtime })
    }

    /// Makes a call. The inner error is the daemon's own answer.
    fn try_call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<Result<T, Status>> {
        self.try_call_within(TIMEOUT, call)
    }

    fn try_call_within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<Result<T, Status>> {
        let answer = self.runtime.block_on(async { tokio::time::timeout(limit, call).await });
        let answer = answer.map_err(|_| error::timeout(self.address.clone(), limit.as_secs()))?;
        Ok(answer.map(Response::into_inner))
    }

    fn call<T>(
        &self,
        name: &'static str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        self.try_call(call)?
            .map_err(|status| error::daemon(self.address.clone(), name, status.message()))
    }

    pub(crate) fn introspect(&self) -> Result<Introspection> {
        let version = self
            .call("Version", client!(self, api::version_client::VersionClient<_>).version(()))?
            .version;
        let mut client = client!(self, api::introspection_client::IntrospectionClient<_>);
        let plugins = self.call("Plugins", client.plugins(api::PluginsRequest::default()))?.plugins;
        let working = plugins.into_iter().filter(|plugin| plugin.init_err.is_none());
        let plugins = working.map(plugin).collect();
        Ok(Introspection { version: version.trim_start_matches('v').into(), plugins })
    }

    /// Every namespace with its images, containers and blobs.
    pub(crate) fn namespaces(&self) -> Result<BTreeMap<String, Namespace>> {
        let mut client = client!(self, api::namespaces_client::NamespacesClient<_>);
        let names = self
            .call("Namespaces.List", client.list(api::ListNamespacesRequest::default()))?
            .namespaces;
        // Users come before what they use, so that nothing is seen without what it was created after.
        let read = |name: &str| {
            let (containers, images) = (self.containers(name)?, self.images(name)?);
            Ok(Namespace {
                containers,
                images,
                content: self.content(name)?,
                ..Namespace::default()
            })
        };
        names
            .into_iter()
            .map(|namespace| Ok((namespace.name.clone(), read(&namespace.name)?)))
            .collect()
    }

    fn images(&self, namespace: &str) -> Result<Vec<ImageRecord>> {
        let mut client = client!(self, api::images_client::ImagesClient<_>);
        let images = self
            .call(
                "Images.List",
                client.list(request(namespace, api::ListImagesRequest::default())),
            )?
            .images;
        let record = |image: api::Image| {
            let (target, created) =
                (image.target.unwrap_or_default(), image.created_at.unwrap_or_default());
            let target = Descriptor::new(&target.media_type, target.digest, target.size);
            ImageRecord {
                name: image.name,
                target,
                created: time(created.seconds, created.nanos),
                is_pinned: image.labels.get(PINNED_LABEL).is_some_and(|value| value == "pinned"),
            }
        };
        Ok(images.into_iter().map(record).collect())
    }

    fn containers(&self, namespace: &str) -> Result<Vec<ContainerRecord>> {
        let mut client = client!(self, api::containers_client::ContainersClient<_>);
        let call = client.list_stream(request(namespace, api::ListContainersRequest::default()));
        let record = |mut own: api::Container| {
            let label = |name: &str| own.labels.get(name).cloned();
            ContainerRecord {
                label: container::label(namespace, &own.id, label),
                cri_kind: container::cri_kind(label),
                created: own.created_at.map_or(0, |at| time(at.seconds, at.nanos)),
                cri: own.extensions.remove(CRI_METADATA).unwrap_or_default().value,
                docker: None,
                runtime: own.runtime.unwrap_or_default().name,
                spec: own.spec.unwrap_or_default().value.into(),
                id: own.id,
                image: own.image,
                snapshotter: own.snapshotter,
                snapshot_key: own.snapshot_key,
            }
        };
        let records = |message: api::ListContainerMessage| message.container.map(record);
        self.call("Containers.ListStream", collect(call, records))
    }

    fn content(&self, namespace: &str) -> Result<HashMap<imgverify_engine::Digest, BlobRecord>> {
        let mut client = client!(self, api::content_client::ContentClient<_>);
        let call = client.list(request(namespace, api::ListContentRequest::default()));
        let blob = |info: api::Info| {
            let size = info.size.try_into().unwrap_or(0);
            let diff_id = info.labels.get(UNCOMPRESSED_LABEL).and_then(|label| label.parse().ok());
            Some((info.digest.parse().ok()?, BlobRecord { size, diff_id }))
        };
        let blobs = |message: api::ListContentResponse| message.info.into_iter().filter_map(blob);
        self.call("Content.List", collect(call, blobs))
    }

    /// The ids of the containers whose process exists.
    pub(crate) fn running(&self, namespace: &str) -> Result<Vec<String>> {
        let mut client = client!(self, api::tasks_client::TasksClient<_>);
        let tasks = self
            .call("Tasks.List", client.list(request(namespace, api::ListTasksRequest::default())))?
            .tasks;
        Ok(tasks
            .into_iter()
            .filter(|task| task.status() != types::v1::Status::Stopped)
            .map(|task| task.id)
            .collect())
    }

    fn snapshots(&self) -> snapshots::snapshots_client::SnapshotsClient<Channel> {
        client!(self, snapshots::snapshots_client::SnapshotsClient<_>)
    }

    /// Whether the daemon says that it has no such snapshot. Asking makes a proxy open its database.
    pub(crate) fn lacks_snapshot(
        &self,
        namespace: &str,
        snapshotter: &str,
        key: &str,
    ) -> Result<bool> {
        let message =
            snapshots::StatSnapshotRequest { snapshotter: snapshotter.into(), key: key.into() };
        let answer = self.try_call(self.snapshots().stat(request(namespace, message)))?;
        Ok(answer.is_err_and(|status| status.code() == tonic::Code::NotFound))
    }

    pub(crate) fn remove_snapshot(
        &self,
        namespace: &str,
        snapshotter: &str,
        key: &str,
    ) -> Result<()> {
        let message =
            snapshots::RemoveSnapshotRequest { snapshotter: snapshotter.into(), key: key.into() };
        self.call("Snapshots.Remove", self.snapshots().remove(request(namespace, message)))
    }

    /// The mounts of a container's snapshot, or what the daemon says in their place.
    pub(crate) fn mounts(
        &self,
        namespace: &str,
        snapshotter: &str,
        key: &str,
    ) -> Result<Result<Vec<Mount>, String>> {
        let message = snapshots::MountsRequest { snapshotter: snapshotter.into(), key: key.into() };
        let answer = self.try_call(self.snapshots().mounts(request(namespace, message)))?;
        Ok(answer.map(|answer| mounts(answer.mounts)).map_err(|status| status.message().into()))
    }

    pub(crate) fn create_lease(
        &self,
        namespace: &str,
        name: &str,
        expiry: jiff::Timestamp,
    ) -> Result<()> {
        let labels = [(EXPIRY_LABEL.into(), format!("{expiry:.0}"))].into();
        let message = api::CreateRequest { id: name.into(), labels };
        let mut leases = client!(self, api::leases_client::LeasesClient<_>);
        self.call("Leases.Create", leases.create(request(namespace, message))).map(drop)
    }

    /// Returns when the collection that follows has ended.
    pub(crate) fn delete_lease_and_collect(&self, namespace: &str, name: &str) -> Result<()> {
        let message = api::DeleteRequest { id: name.into(), sync: true };
        let mut leases = client!(self, api::leases_client::LeasesClient<_>);
        self.try_call_within(COLLECTION_TIMEOUT, leases.delete(request(namespace, message)))?
            .map_err(|status| error::daemon(&self.address, "Leases.Delete", status.message()))
    }

    /// Begins an empty download under the lease `name`, with that as its ref.
    pub(crate) fn begin_ingest(&self, namespace: &str, name: &str) -> Result<()> {
        let message = api::WriteContentRequest { r#ref: name.into(), ..Default::default() };
        let write = leased_request(namespace, name, tonic::codegen::tokio_stream::once(message))?;
        let mut client = client!(self, api::content_client::ContentClient<_>);
        self.call("Content.Write", collect(client.write(write), |_| Some(())))
    }

    pub(crate) fn abort_ingest(&self, namespace: &str, name: &str) -> Result<()> {
        let message = api::AbortRequest { r#ref: name.into() };
        let mut client = client!(self, api::content_client::ContentClient<_>);
        self.call("Content.Abort", client.abort(request(namespace, message)))
    }

    /// Creates the lease `name`, which expires by itself, and under it a view of `parent`, also called `name`.
    pub(crate) fn view(
        &self,
        namespace: &str,
        snapshotter: &str,
        name: &str,
        parent: &str,
        expiry: jiff::Timestamp,
    ) -> Result<Result<Vec<Mount>, String>> {
        self.create_lease(namespace, name, expiry)?;
        let message = snapshots::ViewSnapshotRequest {
            snapshotter: snapshotter.into(),
            key: name.into(),
            parent: parent.into(),
            ..Default::default()
        };
        let view = leased_request(namespace, name, message)?;
        let answer = self.try_call(self.snapshots().view(view))?;
        Ok(answer.map(|answer| mounts(answer.mounts)).map_err(|status| status.message().into()))
    }

    /// Removes what [`view`](Self::view) made. If that fails, the lease's expiry does it.
    pub(crate) fn release(&self, namespace: &str, snapshotter: &str, name: &str) {
        let message =
            snapshots::RemoveSnapshotRequest { snapshotter: snapshotter.into(), key: name.into() };
        let _ = self.try_call(self.snapshots().remove(request(namespace, message)));
        let mut leases = client!(self, api::leases_client::LeasesClient<_>);
        let _ = self.try_call(
            leases.delete(request(namespace, api::DeleteRequest { id: name.into(), sync: true })),
        );
    }
}

/// Reads a streaming reply to its end, and keeps only what `convert` makes of each message.
async fn collect<T, I: IntoIterator, C: Default + Extend<I::Item>>(
    call: impl Future<Output = Result<Response<tonic::Streaming<T>>, Status>>,
    convert: impl Fn(T) -> I,
) -> Result<Response<C>, Status> {
    let (mut stream, mut kept) = (call.await?.into_inner(), C::default());
    while let Some(message) = stream.message().await? {
        kept.extend(convert(message));
    }
    Ok(Response::new(kept))
}
