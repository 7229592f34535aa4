//! `imgverify registry` passes where `ctr images pull` does, and names the host where that fails.

use serde_json::json;
use testkit::{
    Archive, Ran, Setup,
    archive::{INDEX, MANIFEST},
    image::{digest, gzip, zstd},
    registry::{Ending, LOGIN, PASSWORD, Request, Response, Server, Storage, USER},
};

use super::{NAME, Network, app, storage, top, with_password};

/// Turns the right answer to a request into a host's own.
type Fault = fn(&Request, Response) -> Response;

/// A network whose registry.test has the mirrors mirror.test and then storage.test.
pub(super) struct Judge {
    pub(super) network: Network,
    hosts: String,
}

impl Judge {
    pub(super) fn start() -> Self {
        let mut network = Network::with(Setup::new("native"));
        network.node.start();
        let hosts = network.node.folder().join("hosts").display().to_string();
        let judge = Self { network, hosts };
        judge.set_hosts("[host.'mirror.test']\n[host.'storage.test']\n");
        judge
    }

    pub(super) fn set_hosts(&self, text: &str) {
        self.network.save("hosts/registry.test/hosts.toml", text);
    }

    /// Pulls into an empty store, so that every blob is fetched.
    pub(super) fn ctr_pull(&self, name: &str, options: &[&str]) -> Ran {
        let script = r#"ctr images pull --local --snapshotter native "$@" || failed=1
            ctr images ls -q | xargs -r ctr images rm --sync >/dev/null
            ctr leases ls -q | xargs -r ctr leases rm --sync
            exit ${failed:-0}"#;
        let mut command = self.network.node.command(script);
        command.env("CONTAINERD_ADDRESS", &self.network.node.socket);
        command.env("CONTAINERD_NAMESPACE", testkit::node::unique());
        command.env("SSL_CERT_FILE", self.network.certificates.path("ca.crt"));
        command.env("SSL_CERT_DIR", "/run/none");
        Ran::of(command.args(["--hosts-dir", &self.hosts]).args(options).arg(name))
    }

    pub(super) fn check(&self, options: &[&str]) -> Ran {
        self.network.check(&[&["--hosts-dir", &self.hosts], options].concat())
    }

    /// Asserts that both pull `name` if `fault` is empty, and else that both fail, for that reason.
    #[track_caller]
    fn agree(&self, case: &str, name: &str, login: bool, fault: &str) {
        let (user, file) = (format!("{USER}:{PASSWORD}"), self.network.auth_file("*.test"));
        let (of_ctr, own) = (["--user", &user], [name, "--auth-file", &file]);
        let pulled = self.ctr_pull(name, if login { &of_ctr } else { &[] });
        assert_eq!(pulled.status == 0, fault.is_empty(), "{case}: {}", pulled.stderr);
        let ran = self.check(if login { &own } else { &own[..1] });
        let found = ran.summary();
        if fault.is_empty() {
            assert!(found.iter().all(|line| line == "note:unverified"), "{case}: {}", ran.stdout);
            assert_eq!(ran.success().json()["totals"]["layers"], 2, "{case}");
        } else {
            assert!(ran.stdout.contains(fault), "{case}: {}", ran.stdout);
            assert_eq!(
                ran.finds(&["warning:unverified"]).finding("unverified")["origin"],
                json!(null)
            );
        }
    }
}

fn is_tag(request: &Request) -> bool {
    request.path().ends_with("/manifests/v1")
}

fn is_head(request: &Request) -> bool {
    request.method == "HEAD"
}

fn is_by_digest(request: &Request) -> bool {
    request.path().contains("/manifests/sha256:")
}

fn is_layer(request: &Request) -> bool {
    static TOP: std::sync::LazyLock<String> = std::sync::LazyLock::new(top);
    request.is_for(&TOP)
}

fn when(condition: bool, fault: Response, answer: Response) -> Response {
    if condition { fault } else { answer }
}

fn without(mut answer: Response, name: &str) -> Response {
    answer.headers.retain(|(own, _)| own != name);
    answer
}

fn replacing(answer: Response, name: &str, value: &str) -> Response {
    without(answer, name).header(name, value)
}

fn page() -> Response {
    Response::ok("<html>Please log in</html>").header("Content-Type", "text/html; charset=utf-8")
}

fn error_body() -> Response {
    Response::ok(r#"{"errors": [{"code": "DENIED"}]}"#).header("Content-Type", "application/json")
}

fn chunked(answer: Response) -> Response {
    Response { sized: false, ..answer }
}

/// Encodes the answer to a GET, if the request allows it.
fn encoded(request: &Request, mut answer: Response, name: &str) -> Response {
    if is_head(request) || !request.header("accept-encoding").unwrap_or_default().contains(name) {
        return answer;
    }
    answer.body = if name == "gzip" { gzip(&answer.body) } else { zstd(&answer.body) };
    answer.header("Content-Encoding", name)
}

/// Breaks the connection after each 200 bytes of a manifest or a config.
fn in_pieces(request: &Request, _: Response) -> Response {
    let mut answer = storage().answer(&Request { headers: Vec::new(), ..request.clone() });
    if is_head(request) || !answer.body.starts_with(b"{") {
        return answer;
    }
    if let Some(range) = request.header("range") {
        let start: usize = range["bytes=".len()..].split('-').next().unwrap().parse().unwrap();
        let size = answer.body.len();
        answer = Response { status: 206, ..Response::ok(&answer.body[start..]) }
            .header("Content-Range", format!("bytes {start}-{}/{size}", size - 1));
    }
    answer.ending(Ending::Cut(200))
}

/// What a faulty first mirror leads to.
enum Outcome {
    /// It serves the image.
    Works,
    /// It fails for this reason, and a good second mirror saves the pull.
    Saved(&'static str),
    /// It fails for this reason, and no other host is asked.
    Fatal(&'static str),
}
use Outcome::{Fatal, Saved, Works};

fn run_table(cases: Vec<(&str, Fault, Outcome)>) {
    let judge = Judge::start();
    for (case, fault, outcome) in cases {
        let _first = judge.network.serve("mirror.test", fault);
        let second = || judge.network.serve("storage.test", |_, answer| answer);
        match outcome {
            Works => judge.agree(case, NAME, false, ""),
            Saved(reason) => {
                judge.agree(case, NAME, false, &format!("mirror.test: {reason}"));
                let _second = second();
                judge.agree(case, NAME, false, "");
            }
            Fatal(reason) => {
                let _second = second();
                judge.agree(case, NAME, false, &format!("mirror.test: {reason}"));
            }
        }
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_name_is_resolved_as_containerd_resolves_it() {
    const DIGEST: &str = "Docker-Content-Digest";
    const TYPE: &str = "Content-Type";
    const WRONG_TYPE: Outcome = Fatal("its Content-Type is not that of the manifest");
    run_table(vec![
        ("healthy", |_, answer| answer, Works),
        ("no HEAD", |to, answer| when(is_head(to), Response::status(405), answer), Works),
        ("no digest", |_, answer| without(answer, DIGEST), Works),
        ("no length", |_, answer| chunked(answer), Works),
        (
            "a charset",
            |_, answer| replacing(answer, TYPE, &format!("{MANIFEST}; charset=x")),
            Works,
        ),
        (
            "no GET of a tag",
            |to, answer| when(is_tag(to) && !is_head(to), Response::status(404), answer),
            Works,
        ),
        (
            "a type only on HEAD",
            |to, answer| if is_head(to) { answer } else { replacing(answer, TYPE, "text/html") },
            Works,
        ),
        (
            "HEAD 404",
            |to, answer| when(is_head(to), Response::status(404), answer),
            Saved("it answers 404 to the HEAD"),
        ),
        (
            "HEAD 501",
            |to, answer| when(is_head(to), Response::status(501), answer),
            Saved("it answers 501"),
        ),
        (
            "only tags",
            |to, answer| when(is_by_digest(to), Response::status(404), answer),
            Saved("it resolves the name, but answers 404"),
        ),
        (
            "too large",
            |to, answer| {
                when(is_tag(to), chunked(answer.clone()).header("Content-Length", 5 << 20), answer)
            },
            Saved("its manifest is larger"),
        ),
        ("a web page", |_, _| page(), Fatal("it answers with a web page")),
        ("an error body", |_, _| error_body(), Fatal("it answers with a message")),
        (
            "an error body as a manifest",
            |_, _| {
                replacing(error_body(), TYPE, MANIFEST).header(DIGEST, digest(error_body().body))
            },
            Fatal("it answers with a message"),
        ),
        (
            "a web page for the digest",
            |to, answer| when(is_by_digest(to), page(), answer),
            Fatal("it answers with a web page"),
        ),
        ("304", |_, _| Response::status(304), Fatal("it answers 304")),
        (
            "a bare digest",
            |_, answer| replacing(answer, DIGEST, &top()["sha256:".len()..]),
            Fatal("its Docker-Content-Digest header"),
        ),
        (
            "length 0",
            |to, answer| if is_head(to) { Response { body: vec![], ..answer } } else { answer },
            Fatal("it gives the manifest's length wrongly, as 0"),
        ),
        (
            "another length",
            |to, answer| {
                if is_head(to) { Response { body: vec![0; 99], ..answer } } else { answer }
            },
            Fatal("it gives the manifest's length wrongly, as 99"),
        ),
        (
            "no digest and no GET",
            |to, answer| {
                when(is_tag(to) && !is_head(to), Response::status(403), without(answer, DIGEST))
            },
            Fatal("it answers 403"),
        ),
        ("no type", |_, answer| without(answer, TYPE), WRONG_TYPE),
        ("JSON", |_, answer| replacing(answer, TYPE, "application/json"), WRONG_TYPE),
        ("text", |_, answer| replacing(answer, TYPE, "text/plain"), WRONG_TYPE),
        ("an index", |_, answer| replacing(answer, TYPE, INDEX), WRONG_TYPE),
    ]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn content_is_fetched_as_containerd_fetches_it() {
    const ENCODING: &str = "Content-Encoding";
    run_table(vec![
        ("gzip", |to, answer| encoded(to, answer, "gzip"), Works),
        ("zstd", |to, answer| chunked(encoded(to, answer, "zstd")), Works),
        ("documents in pieces", in_pieces, Works),
        ("203", |_, answer| Response { status: 203, ..answer }, Works),
        (
            "a layer as HTML",
            |to, answer| {
                if is_layer(to) {
                    chunked(answer).header("Content-Type", "text/html")
                } else {
                    answer
                }
            },
            Works,
        ),
        (
            "500",
            |to, answer| when(is_layer(to), Response::status(500), answer),
            Saved("it answers 500"),
        ),
        (
            "an unknown encoding",
            |to, answer| if is_layer(to) { answer.header(ENCODING, "br") } else { answer },
            Saved("its Content-Encoding"),
        ),
        (
            "a layer's own gzip as its encoding",
            |to, answer| if is_layer(to) { answer.header(ENCODING, "gzip") } else { answer },
            Fatal("its Content-Encoding"),
        ),
        (
            "a web page",
            |to, answer| when(is_layer(to), page(), answer),
            Fatal("it answers with a web"),
        ),
        (
            "an error body",
            |to, answer| when(is_layer(to), chunked(error_body()), answer),
            Fatal("it answers with a message"),
        ),
        (
            "text for every blob",
            |to, answer| when(to.path().contains("/blobs/"), Response::ok("Blocked\n"), answer),
            Fatal("it answers with a message"),
        ),
        (
            "204",
            |to, answer| when(is_layer(to), Response::status(204), answer),
            Fatal("it answers 204"),
        ),
        (
            "no byte of the body",
            |to, answer| if is_layer(to) { answer.ending(Ending::Cut(0)) } else { answer },
            Fatal("the connection broke"),
        ),
    ]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn hosts_are_chosen_as_containerd_chooses_them() {
    let judge = Judge::start();
    let network = &judge.network;
    let manifest = Archive::default().add_image(&app());
    let by_digest = format!("registry.test/team/app@{}", manifest["digest"].as_str().unwrap());
    let _first = network.serve("mirror.test", |_, answer| answer);
    let second = network
        .serve("storage.test", |to, answer| when(is_layer(to), Response::status(404), answer));

    // The capability `pull` decides who resolves, and not who is asked for a blob.
    judge.set_hosts("[host.'storage.test']\n[host.'mirror.test']\ncapabilities = ['push']");
    judge.agree("a blob from a host that only pushes", NAME, false, "");
    judge.set_hosts("[host.'mirror.test']\ncapabilities = ['resolve']");
    judge.agree("resolve without pull", NAME, false, "registry.test: cannot connect");
    judge.set_hosts("[host.'mirror.test']\ncapabilities = ['pull']");
    judge.agree("a digest needs no resolve", &by_digest, false, "");
    drop(second);

    // A blob's HEAD is never sent by containerd, so its fault is no finding.
    judge.set_hosts("[host.'storage.test']");
    let _second = network.serve("storage.test", |to, answer| {
        when(is_head(to) && is_layer(to), Response::status(404), answer)
    });
    judge.ctr_pull(NAME, &[]).success();
    judge.check(&[NAME, "--quick"]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn urls_are_warned_of_and_not_asked() {
    let judge = Judge::start();
    let network = &judge.network;
    let serve = |url: &str, has_layer: bool| {
        let mut storage = Storage::default();
        let edit = |manifest: &mut serde_json::Value| manifest["layers"][1]["urls"] = json!([url]);
        let manifest = storage.blobs.add_edited(&app(), edit);
        let storage = storage.tagged("team/app:v1", manifest);
        Server::start(&network.node, "mirror.test:443", network.tls(), move |to| {
            when(is_layer(to) && !has_layer, Response::status(404), storage.answer(to))
        })
    };
    judge.set_hosts("[host.'mirror.test']");
    let url = format!("https://auth.test/v2/team/app/blobs/{}?key=s3cret", top());
    let server = serve(&url, true);
    judge.agree("a URL that is down", NAME, false, "has urls at auth.test");
    drop(server);

    let server = serve("ipfs://layer", true);
    judge.agree("a URL that containerd ignores", NAME, false, "");
    drop(server);

    let (_server, elsewhere) = (serve(&url, false), network.serve("auth.test", |_, answer| answer));
    judge.check(&[NAME]).finds(&["warning:unverified"]);
    assert_eq!(elsewhere.requests().len(), 0);
    judge.ctr_pull(NAME, &[]).success();
}

/// Takes only the token `s3cret`, and sends `challenge` for anything else.
fn with_token(request: &Request, answer: Response, challenge: &str) -> Response {
    let refusal = Response::status(401).header("WWW-Authenticate", challenge);
    when(request.header("authorization") != Some("Bearer s3cret"), refusal, answer)
}

const BEARER: &str = r#"Bearer realm="https://auth.test/token",service="test""#;

#[test]
#[ignore = "needs root: run scripts/test"]
fn logins_succeed_and_fail_as_in_containerd() {
    let judge = Judge::start();
    let network = &judge.network;
    judge.set_hosts("[host.'mirror.test']");
    const BOTH: &str = r#"{"token": "s3cret", "access_token": "s3cret"}"#;
    let spaced = r#"Bearer realm="https://auth.test/token" service="test""#;
    let second = r#"Negotiate, Bearer realm="https://auth.test/token""#;
    // The challenge, the status for a POST, the token service's answer, a login, and the fault.
    for (challenge, post, token, login, fault) in [
        (spaced, 200, r#"{"Token": "s3cret", "issued_at": null} and more"#, false, ""),
        (second, 200, BOTH, false, "it asks for a kind of authentication"),
        (BEARER, 200, r#"{"token": "s3cret", "expires_in": "60"}"#, false, "expires_in is not"),
        (BEARER, 200, r#"{"token": "s3cret", "issued_at": ""}"#, false, "issued_at is not"),
        (BEARER, 200, r#"{"token": "s3cret"}"#, true, "it has no access_token"),
        (BEARER, 405, BOTH, true, ""),
        (BEARER, 403, BOTH, true, "it refuses the credentials"),
    ] {
        let _mirror =
            network.serve("mirror.test", move |to, answer| with_token(to, answer, challenge));
        let _service = network.serve("auth.test", move |to, _| Response {
            status: if to.method == "POST" { post } else { 200 },
            ..Response::ok(token)
        });
        judge.agree(&format!("{challenge} {post} {token}"), NAME, login, fault);
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_challenge_after_a_redirect_is_answered_for_that_host() {
    let judge = Judge::start();
    let network = &judge.network;
    judge.set_hosts("[host.'mirror.test']");
    let onward = |to: &Request| Response::redirect(format!("https://storage.test{}", to.path()));
    let _service = network.serve("auth.test", |_, _| Response::ok(r#"{"token": "s3cret"}"#));
    let mirror = network.serve("mirror.test", move |to, _| onward(to));
    let target = network.serve("storage.test", |to, answer| with_token(to, answer, BEARER));
    judge.agree("an anonymous token", NAME, false, "");
    assert!(mirror.requests().iter().all(|request| request.header("authorization").is_none()));
    drop((mirror, target));

    let mirror = network.serve("mirror.test", move |to, _| with_password(to, onward(to)));
    let target = network.serve("storage.test", with_password);
    let options = [NAME, "--auth-file", &network.auth_file("mirror.test")];
    let refusal = "mirror.test: it points to storage.test: it refuses access without credentials";
    judge.check(&options).finds(&["warning:unverified"]).says(refusal);
    assert!(target.requests().iter().all(|request| request.header("authorization").is_none()));
    judge.agree("a password for each", NAME, true, "");
    drop(mirror);

    let plain = Server::start(&network.node, "storage.test:80", None, |to| {
        with_password(to, storage().answer(to))
    });
    let _mirror = network.serve("mirror.test", |to, _| {
        Response::redirect(format!("http://storage.test{}", to.path()))
    });
    judge.check(&[NAME, "--auth-file", &network.auth_file("storage.test")]).says("without TLS");
    assert!(plain.requests().iter().all(|request| request.header("authorization").is_none()));
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn every_pull_secret_for_a_host_is_tried() {
    let network = Network::new();
    let secret = |auth: &str| {
        let config = json!({"auths": {"registry.test": {"auth": auth}}}).to_string();
        format!("---\n{}\n", json!({"kind": "Secret", "stringData": {".dockerconfigjson": config}}))
    };
    // That is other:s3cret.
    const OTHER: &str = "b3RoZXI6czNjcmV0";
    let alone = network.save("alone.yaml", secret(OTHER));
    let both = network.save("both.yaml", secret(OTHER) + &secret(LOGIN));
    // The other user is refused, sees no such repository, or may read only its manifests.
    let faults: [Fault; 4] = [
        with_password,
        |_, _| Response::status(404),
        |_, _| Response::status(403),
        |to, answer| when(is_layer(to), Response::status(403), answer),
    ];
    for fault in faults {
        let _registry = network.serve("registry.test", move |to, answer| {
            let is_other = to.header("authorization").is_some_and(|login| login.ends_with(OTHER));
            if is_other { fault(to, answer) } else { with_password(to, answer) }
        });
        assert_ne!(network.check(&[NAME, "--auth-file", &alone]).status, 0);
        network.check(&[NAME, "--auth-file", &both]).finds(&[]);
    }
}
