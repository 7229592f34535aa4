//! The two HTTP endpoints of `watch`.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::oneshot,
    task::JoinHandle,
};

use imgverify_engine::{report::render::prometheus::Metrics, run::parallel::lock};

/// The time for one request, from the connection to the last byte of the answer.
const DEADLINE: Duration = Duration::from_secs(5);
/// Past this many connections the oldest is closed, so that slow clients can neither use up the
/// file descriptors nor keep a probe waiting.
const CONNECTIONS: usize = 256;
const REQUEST_SIZE: usize = 16 << 10;
/// The pause after `accept` fails, as it does while file descriptors are short.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Dropping it closes the port.
pub type Server = oneshot::Sender<()>;

/// Serves in the background, and gives the address that it is bound to.
pub fn start(
    address: SocketAddr,
    metrics: Arc<Mutex<Metrics>>,
) -> io::Result<(Server, SocketAddr)> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind(address))?;
    let bound = listener.local_addr()?;
    runtime.spawn(accept(listener, metrics));
    let (running, dropped) = oneshot::channel();
    thread::Builder::new().spawn(move || runtime.block_on(dropped))?;
    Ok((running, bound))
}

async fn accept(listener: TcpListener, metrics: Arc<Mutex<Metrics>>) {
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(serve(stream, metrics.clone())));
    }
}

/// Answers one request. A client that fails or is too slow harms only itself, so that is not logged.
async fn serve(stream: TcpStream, metrics: Arc<Mutex<Metrics>>) {
    let service =
        service_fn(|request| std::future::ready(Ok::<_, Infallible>(answer(&request, &metrics))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(REQUEST_SIZE)
        .serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(DEADLINE, connection).await;
}

fn answer(request: &Request<Incoming>, metrics: &Mutex<Metrics>) -> Response<Full<Bytes>> {
    let reads = [Method::GET, Method::HEAD].contains(request.method());
    let (status, body) = match request.uri().path() {
        _ if !reads => (StatusCode::METHOD_NOT_ALLOWED, String::new()),
        "/metrics" => (StatusCode::OK, lock(metrics).to_string()),
        // Damage on the node is no reason to restart this process, so health says only that it runs.
        "/healthz" => (StatusCode::OK, "ok\n".into()),
        _ => (StatusCode::NOT_FOUND, "try /metrics or /healthz\n".into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    let text = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, text);
    response
}
