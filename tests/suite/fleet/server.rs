//! The HTTP server of `watch`, against clients that misbehave.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Stdio},
    time::Duration,
};

use crate::imgverify;

/// A `watch` on an empty folder, whose scans fail and whose server runs.
struct Server {
    watch: Child,
    address: String,
    _root: tempfile::TempDir,
}

impl Server {
    fn start() -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut command = imgverify();
        command.args(["watch", "--listen", "127.0.0.1:0", "--root"]).arg(root.path());
        let mut watch = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(watch.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        let address = line.split_whitespace().last().unwrap().into();
        Self { watch, address, _root: root }
    }

    fn send(&self, request: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(request).unwrap();
        stream
    }

    fn ask(&self, request: &str) -> String {
        let mut answer = String::new();
        self.send(request.as_bytes()).read_to_string(&mut answer).unwrap();
        answer
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.watch.kill();
        let _ = self.watch.wait();
    }
}

#[test]
fn slow_clients_do_not_block_the_probe() {
    let server = Server::start();
    let mut slow: Vec<_> = (0..300).map(|_| server.send(b"GET /metrics HTTP/1.1\r\nX: ")).collect();
    assert!(server.ask("GET /healthz HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 200"));

    // A client that keeps sending is cut off too: the deadline is for the whole request.
    let mut last = slow.pop().unwrap();
    testkit::run::wait_for("the deadline", || last.write_all(b"x").is_err());
}

#[test]
fn each_request_gets_its_status() {
    let server = Server::start();
    for (request, status) in [
        ("GET /metrics?x=1 HTTP/1.1", "HTTP/1.1 200"),
        ("HEAD /healthz HTTP/1.0", "HTTP/1.0 200"),
        ("GET /absent HTTP/1.1", "HTTP/1.1 404"),
        ("POST /metrics HTTP/1.1", "HTTP/1.1 405"),
        ("\u{1}\u{2} nonsense", "HTTP/1.1 400"),
    ] {
        let answer = server.ask(&format!("{request}\r\n\r\n"));
        assert!(answer.starts_with(status), "{request}: {answer}");
    }
    assert!(server.ask("GET /metrics HTTP/1.1\r\n\r\n").ends_with("imgverify_run_success 0\n"));
}
