//! An HTTP server that answers as a test tells it to, however wrongly, and records its requests.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use rustls::{
    RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use super::{Certificates, network::address_of};
use crate::Node;

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub method: String,
    /// The path with its query.
    pub target: String,
    /// With their names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: String,
    /// How many earlier requests had this method and target.
    pub repeats: usize,
}

impl Request {
    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    /// Whether it asks for the blob or the manifest `digest`.
    pub fn is_for(&self, digest: &str) -> bool {
        self.path().ends_with(digest)
    }
}

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    /// Whether it has a Content-Length.
    pub sized: bool,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug)]
pub enum Ending {
    Whole,
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// Nothing more comes after this many bytes of the body.
    Stall(usize),
    /// A byte of the body comes every tenth of a second.
    Trickle,
    /// Not even the status comes.
    Silence,
}

impl Response {
    pub fn status(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Vec::new(), sized: true, ending: Ending::Whole }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::status(200) }
    }

    pub fn redirect(location: impl ToString) -> Self {
        Self::status(307).header("Location", location)
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub fn ending(self, ending: Ending) -> Self {
        Self { ending, ..self }
    }
}

/// The server's side of TLS.
#[derive(Clone)]
pub struct Tls(Arc<ServerConfig>);

impl Tls {
    /// Shows the certificate `name`. With `needs_client`, it demands one that `ca` has signed.
    pub fn new(certificates: &Certificates, name: &str, needs_client: bool) -> Self {
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let read = |name: &str| {
            CertificateDer::from_pem_file(certificates.path(&format!("{name}.crt"))).unwrap()
        };
        let mut clients = WebPkiClientVerifier::no_client_auth();
        if needs_client {
            let mut roots = RootCertStore::empty();
            roots.add(read("ca")).unwrap();
            clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .unwrap();
        }
        let key = PrivateKeyDer::from_pem_file(certificates.path(&format!("{name}.key"))).unwrap();
        let builder = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap();
        Self(
            builder
                .with_client_cert_verifier(clients)
                .with_single_cert(vec![read(name)], key)
                .unwrap()
                .into(),
        )
    }
}

type Handler = dyn Fn(&Request) -> Response + Send + Sync;

/// It stops listening when it is dropped. Each connection serves one request.
pub struct Server {
    listener: TcpListener,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// Listens on `host`, such as `registry.test:443`. A 200 to a CONNECT opens a tunnel, as does
    /// any SOCKS5 request.
    pub fn start(
        node: &Node,
        host: &str,
        tls: Option<Tls>,
        handler: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        let handler: Arc<Handler> = Arc::new(handler);
        let requests = Arc::new(Mutex::default());
        let log = requests.clone();
        let listener = node.in_network(|| {
            let listener = TcpListener::bind(address_of(host)).unwrap();
            let accepting = listener.try_clone().unwrap();
            thread::spawn(move || {
                while let Ok((stream, _)) = accepting.accept() {
                    let (tls, handler, log) = (tls.clone(), handler.clone(), log.clone());
                    thread::spawn(move || connection(stream, tls, &*handler, &log));
                }
            });
            listener
        });
        Self { listener, requests }
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    /// The GETs of the blob or the manifest `digest`.
    pub fn gets(&self, digest: &str) -> Vec<Request> {
        let mut requests = self.requests();
        requests.retain(|request| request.method == "GET" && request.is_for(digest));
        requests
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn connection(
    mut stream: TcpStream,
    tls: Option<Tls>,
    handler: &Handler,
    log: &Mutex<Vec<Request>>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    if let Some(Tls(config)) = tls {
        let mut secured = StreamOwned::new(ServerConnection::new(config).unwrap(), stream);
        let served = serve(&mut secured, handler, log);
        secured.conn.send_close_notify();
        let _ = secured.flush();
        // Closing with unread bytes would reset the connection, and lose an alert on its way.
        secured.sock.shutdown(Shutdown::Write)?;
        io::copy(&mut secured.sock, &mut io::sink())?;
        return served.map(drop);
    }
    let mut first = [0];
    stream.peek(&mut first)?;
    // This is how Go answers the start of a TLS handshake.
    if first == [0x16] {
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")?;
        return io::copy(&mut stream, &mut io::sink()).map(drop);
    }
    if first == [5] {
        let target = socks(&mut stream)?;
        let request = Request { method: "SOCKS5".into(), target, ..Request::default() };
        log.lock().unwrap().push(request.clone());
        return tunnel(stream, &request.target);
    }
    match serve(&mut stream, handler, log)? {
        Some(target) => tunnel(stream, &target),
        None => Ok(()),
    }
}

/// Answers one request. Returns the target if that was a CONNECT which is granted.
fn serve(
    stream: &mut (impl Read + Write),
    handler: &Handler,
    log: &Mutex<Vec<Request>>,
) -> io::Result<Option<String>> {
    let mut request = read_request(&mut BufReader::new(&mut *stream))?;
    let mut earlier = log.lock().unwrap();
    let same = |other: &&Request| other.method == request.method && other.target == request.target;
    request.repeats = earlier.iter().filter(same).count();
    earlier.push(request.clone());
    drop(earlier);

    let response = handler(&request);
    if request.method == "CONNECT" && response.status == 200 {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return Ok(Some(request.target));
    }
    let mut head = format!("HTTP/1.1 {} Test\r\nConnection: close\r\n", response.status);
    if response.sized {
        head += &format!("Content-Length: {}\r\n", response.body.len());
    }
    for (name, value) in &response.headers {
        head += &format!("{name}: {value}\r\n");
    }
    if !matches!(response.ending, Ending::Silence) {
        stream.write_all(format!("{head}\r\n").as_bytes())?;
    }
    let body = if request.method == "HEAD" { &[][..] } else { &response.body };
    match response.ending {
        Ending::Whole => stream.write_all(body)?,
        Ending::Cut(size) | Ending::Stall(size) => {
            stream.write_all(&body[..size.min(body.len())])?
        }
        Ending::Silence => {}
        Ending::Trickle => {
            for byte in body {
                stream.write_all(&[*byte])?;
                stream.flush()?;
                thread::sleep(Duration::from_millis(100));
            }
        }
    }
    stream.flush()?;
    if matches!(response.ending, Ending::Stall(_) | Ending::Silence) {
        io::copy(stream, &mut io::sink())?;
    }
    Ok(None)
}

fn read_request(input: &mut impl BufRead) -> io::Result<Request> {
    let mut lines = input.by_ref().lines();
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut words = first.split(' ').map(String::from);
    let (method, target) = (words.next().unwrap(), words.next().unwrap());
    let mut request = Request { method, target, ..Request::default() };
    for line in lines {
        let line = line?;
        let Some((name, value)) = line.split_once(':') else { break };
        request.headers.push((name.to_lowercase(), value.trim().into()));
    }
    let length = request.header("content-length").map_or(0, |length| length.parse().unwrap());
    input.take(length).read_to_string(&mut request.body)?;
    Ok(request)
}

/// Grants a SOCKS5 connection to a host that is given by its name, and returns that with its port.
fn socks(stream: &mut TcpStream) -> io::Result<String> {
    // The last byte of each head is the length of the rest, but for the port.
    let read = |mut stream: &TcpStream, head: usize, port: usize| {
        let mut bytes = vec![0; head];
        stream.read_exact(&mut bytes)?;
        bytes = vec![0; usize::from(bytes[head - 1]) + port];
        stream.read_exact(&mut bytes).map(|()| bytes)
    };
    read(stream, 2, 0)?;
    stream.write_all(&[5, 0])?;
    let target = read(stream, 5, 2)?;
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    let (name, port) = target.split_last_chunk().unwrap();
    Ok(format!("{}:{}", String::from_utf8_lossy(name), u16::from_be_bytes(*port)))
}

fn tunnel(client: TcpStream, target: &str) -> io::Result<()> {
    let server = TcpStream::connect(address_of(target))?;
    let forward = |mut from: &TcpStream, mut to: &TcpStream| {
        let _ = io::copy(&mut from, &mut to);
        let _ = to.shutdown(Shutdown::Write);
    };
    thread::scope(|scope| {
        scope.spawn(|| forward(&client, &server));
        forward(&server, &client);
    });
    Ok(())
}
