//! `fuse-overlayfs-proxy SOCKET ROOT`: a proxy snapshotter for the tests.
//!
//! Debian does not package upstream's plugin. This one keeps its layout, database and mounts, so
//! that the real containerd and the real fuse-overlayfs write every file.

mod database;
mod store;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use containerd_client::services::v1::snapshots as api;
use tonic::{
    Request, Response, Status,
    body::Body,
    codegen::{BoxFuture, Service, http},
};

use self::store::Store;

#[derive(Clone)]
struct Proxy(Arc<Mutex<Store>>);

/// One method, as a function of the store and the request.
struct Method<F>(Proxy, F);

impl<In, Out, F: FnMut(&mut Store, In) -> Result<Out, Status>> Service<Request<In>> for Method<F> {
    type Response = Response<Out>;
    type Error = Status;
    type Future = std::future::Ready<Result<Response<Out>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut store = self.0.0.lock().unwrap();
        store.open_database();
        std::future::ready(self.1(&mut store, request.into_inner()).map(Response::new))
    }
}

impl Proxy {
    /// A stream of one message is the same on the wire, so this serves `List` too.
    async fn unary<In, Out>(
        self,
        request: http::Request<Body>,
        method: impl FnMut(&mut Store, In) -> Result<Out, Status>,
    ) -> http::Response<Body>
    where
        In: prost::Message + Default + 'static,
        Out: prost::Message + 'static,
    {
        tonic::server::Grpc::new(tonic_prost::ProstCodec::<Out, In>::default())
            .unary(Method(self, method), request)
            .await
    }

    async fn route(self, request: http::Request<Body>) -> http::Response<Body> {
        macro_rules! method {
            ($store:ident, $message:ident: $kind:ident => $answer:expr) => {
                self.unary(request, |$store: &mut Store, $message: api::$kind| $answer).await
            };
        }
        match request.uri().path().rsplit('/').next().unwrap_or_default() {
            "Prepare" => {
                method!(store, it: PrepareSnapshotRequest => store.create(it.key, it.parent, store::ACTIVE).map(|mounts| api::PrepareSnapshotResponse { mounts }))
            }
            "View" => {
                method!(store, it: ViewSnapshotRequest => store.create(it.key, it.parent, store::VIEW).map(|mounts| api::ViewSnapshotResponse { mounts }))
            }
            "Mounts" => {
                method!(store, it: MountsRequest => store.mounts(&it.key).map(|mounts| api::MountsResponse { mounts }))
            }
            "Commit" => method!(store, it: CommitSnapshotRequest => store.commit(it.name, &it.key)),
            "Remove" => method!(store, it: RemoveSnapshotRequest => store.remove(&it.key)),
            "Stat" => {
                method!(store, it: StatSnapshotRequest => store.info(&it.key).map(|info| api::StatSnapshotResponse { info: Some(info) }))
            }
            "Update" => {
                method!(store, it: UpdateSnapshotRequest => store.info(&it.info.unwrap_or_default().name).map(|info| api::UpdateSnapshotResponse { info: Some(info) }))
            }
            "Usage" => {
                method!(store, it: UsageRequest => store.get(&it.key).map(|own| api::UsageResponse { size: own.size as i64, inodes: own.inodes as i64 }))
            }
            "List" => {
                method!(store, _it: ListSnapshotsRequest => store.snapshots.keys().map(|key| store.info(key)).collect::<Result<_, _>>().map(|info| api::ListSnapshotsResponse { info }))
            }
            "Cleanup" => method!(_store, _it: CleanupRequest => Ok(())),
            other => Status::unimplemented(other).into_http(),
        }
    }
}

impl Service<http::Request<Body>> for Proxy {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let proxy = self.clone();
        Box::pin(async move { Ok(proxy.route(request).await) })
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, socket, root] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: fuse-overlayfs-proxy SOCKET ROOT".into());
    };
    let proxy = Proxy(Arc::new(Mutex::new(Store::open(root.into()))));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let connections = tokio_stream::wrappers::UnixListenerStream::new(
            tokio::net::UnixListener::bind(socket)?,
        );
        Ok(tonic::transport::Server::builder().serve_with_incoming(proxy, connections).await?)
    })
}
