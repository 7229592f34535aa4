//! The two HTTP endpoints of `watch`.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::Duration,
};

use crate::render::prometheus::Metrics;

/// Connections that are served at once. A client that stalls holds up only its own.
const CONNECTIONS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_SIZE: u64 = 16 << 10;

/// Serves in the background, and gives the address that it is bound to.
pub fn start(address: SocketAddr, metrics: Arc<Mutex<Metrics>>) -> io::Result<SocketAddr> {
    let listener = TcpListener::bind(address)?;
    let bound = listener.local_addr()?;
    thread::Builder::new().spawn(move || {
        for stream in listener.incoming() {
            // Each connection holds a reference, so their count is the number being served.
            match stream.ok().filter(|_| Arc::strong_count(&metrics) < CONNECTIONS) {
                Some(stream) => {
                    let metrics = metrics.clone();
                    let _ = thread::Builder::new().spawn(move || answer(&stream, &metrics));
                }
                None => thread::sleep(Duration::from_millis(10)),
            }
        }
    })?;
    Ok(bound)
}

fn answer(mut stream: &TcpStream, metrics: &Mutex<Metrics>) -> io::Result<()> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    let lines = BufReader::new(stream.take(REQUEST_SIZE)).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let mut words = head.first().into_iter().flat_map(|line| line.split([' ', '?']));
    let method = words.next();
    let (status, body) = match (method, words.next()) {
        (Some("GET" | "HEAD"), Some("/metrics")) => {
            ("200 OK", metrics.lock().unwrap_or_else(PoisonError::into_inner).to_string())
        }
        // Damage on the node is no reason to restart this process, so health says only that it runs.
        (Some("GET" | "HEAD"), Some("/healthz")) => ("200 OK", "ok\n".into()),
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "try /metrics or /healthz\n".into()),
        _ => ("405 Method Not Allowed", String::new()),
    };
    let headers = format!(
        "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    let body = if method == Some("HEAD") { "" } else { &body };
    stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").as_bytes())
}
