//! `imgverify registry` and `--fetch`, against servers on loopback in a private network.

mod daemons;
mod distribution;
mod faults;
mod fetch;
mod files;
mod hostile;
mod ingests;
mod logins;
mod pulls;
mod settings;
mod tls;

use std::{process::Command, sync::LazyLock};

use testkit::{
    Image, Layer, Node, Ran, Setup,
    archive::save,
    programs::tiny_base,
    registry::{Certificates, LOGIN, PASSWORD, Request, Response, Server, Storage, Tls},
};

const NAME: &str = "registry.test/team/app:v1";

/// An image whose second layer is too large for one read, and does not compress.
fn app() -> Image {
    static APP: LazyLock<Image> = LazyLock::new(build_app);
    APP.clone()
}

fn build_app() -> Image {
    let mut random = fastrand::Rng::with_seed(1);
    let data: Vec<u8> = (0..200_000).map(|_| random.u8(..)).collect();
    let top = Layer::new().dir("srv").file("srv/data", data).file("srv/motd", "hello\n");
    Image::new("app").named(NAME).gzip_layer(&tiny_base()).gzip_layer(&top).command(&["true"])
}

fn storage() -> Storage {
    Storage::default().with("team/app:v1", &app())
}

/// The digest of the large layer.
fn top() -> String {
    app().blob_digest(1)
}

/// A private network with host names and a CA, and no daemon yet.
struct Network {
    node: Node,
    certificates: Certificates,
}

impl Network {
    fn new() -> Self {
        Self::with(Setup::new("overlayfs"))
    }

    fn with(setup: Setup) -> Self {
        let node = setup.prepare();
        node.add_host_names();
        let certificates = Certificates::new(node.folder());
        Self { node, certificates }
    }

    fn tls(&self) -> Option<Tls> {
        Some(Tls::new(&self.certificates, "server", false))
    }

    /// A server with TLS on `host`, whose `handler` gets each request and the right answer to it.
    fn serve(
        &self,
        host: &str,
        handler: impl Fn(&Request, Response) -> Response + Send + Sync + 'static,
    ) -> Server {
        let storage = storage();
        let handler = move |request: &Request| handler(request, storage.answer(request));
        Server::start(&self.node, &format!("{host}:443"), self.tls(), handler)
    }

    fn save(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        save(self.node.folder(), name, text).display().to_string()
    }

    /// A Docker config.json with the tests' login for `host`.
    fn auth_file(&self, host: &str) -> String {
        self.save("config.json", format!(r#"{{"auths": {{"{host}": {{"auth": "{LOGIN}"}}}}}}"#))
    }

    /// `imgverify registry --format json`, with no CA but the system's.
    fn untrusting(&self, options: &[&str]) -> Command {
        let mut command = self.node.command(r#"exec imgverify registry --format json "$@""#);
        command.args(options);
        command
    }

    /// The same, with the tests' CA as the system's.
    fn command(&self, options: &[&str]) -> Command {
        let mut command = self.untrusting(options);
        command
            .env("SSL_CERT_FILE", self.certificates.path("ca.crt"))
            .env("SSL_CERT_DIR", "/run/none");
        command
    }

    #[track_caller]
    fn check(&self, options: &[&str]) -> Ran {
        without_secrets(Ran::of(&mut self.command(options)))
    }
}

/// Every password, token and signature in these tests has `s3cret` in it.
#[track_caller]
fn without_secrets(ran: Ran) -> Ran {
    assert!(PASSWORD.contains("s3cret"));
    for secret in ["s3cret", &LOGIN[..16]] {
        assert!(!ran.stdout.contains(secret) && !ran.stderr.contains(secret), "{ran:?}");
    }
    ran
}

/// Demands the tests' password.
fn with_password(request: &Request, answer: Response) -> Response {
    if request.header("authorization") == Some(&format!("Basic {LOGIN}")) {
        return answer;
    }
    Response::status(401).header("WWW-Authenticate", r#"Basic realm="test""#)
}

/// Changes one byte of the large layer.
fn with_changed_layer(request: &Request, mut answer: Response) -> Response {
    if request.is_for(&top()) {
        answer.body[100_000] ^= 1;
    }
    answer
}
