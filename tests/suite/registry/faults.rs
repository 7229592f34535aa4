//! A registry that misbehaves. What cannot be fetched is never called damaged.

use std::time::Instant;

use testkit::{
    Ran,
    registry::{Ending, Request, Response, Server, Storage},
};

use super::{NAME, Network, app, storage, top, with_changed_layer, with_password, without_secrets};

const UNVERIFIED: &[&str] = &["warning:unverified"];

type Fault = fn(&Request, Response) -> Response;

/// Applies `fault` to the answers for the large layer.
fn on_layer(fault: Fault) -> impl Fn(&Request, Response) -> Response {
    let top = top();
    move |request, answer| if request.is_for(&top) { fault(request, answer) } else { answer }
}

fn whole_layer() -> Response {
    Response::ok(app().layers[1].1.clone())
}

fn ranges(server: &Server) -> Vec<String> {
    server.gets(&top()).iter().filter_map(|get| get.header("range").map(String::from)).collect()
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_broken_download_is_resumed() {
    let network = Network::new();
    let last = app().layers[1].1.len() - 1;
    let cases: [(Fault, &[usize]); 4] = [
        (|_, answer| answer.ending(Ending::Cut(70_000)), &[70_000, 140_000, 210_000]),
        (|_, answer| Response { sized: false, ..answer }.ending(Ending::Cut(150_000)), &[150_000]),
        (|_, answer| answer.ending(Ending::Stall(150_000)), &[150_000]),
        // It knows no ranges.
        (|request, _| whole_layer().ending(Ending::Cut(150_000 << request.repeats)), &[150_000]),
    ];
    for (fault, starts) in cases {
        let server = network.serve("registry.test", on_layer(fault));
        network.check(&[NAME, "--registry-timeout", "2s"]).finds(&[]);
        let expected: Vec<_> = starts.iter().map(|start| format!("bytes={start}-{last}")).collect();
        assert_eq!(ranges(&server), expected);
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn what_cannot_be_fetched_is_unverified() {
    let network = Network::new();
    let cases: [(Fault, &str); 11] = [
        (|_, answer| answer.ending(Ending::Cut(0)), "the connection broke"),
        (|_, _| whole_layer().ending(Ending::Cut(50_000)), "the connection broke"),
        (|_, answer| answer.ending(Ending::Silence), "timed out"),
        (|_, answer| answer.ending(Ending::Trickle), "timed out"),
        (|_, _| Response::status(503), "it answers 503 Service Unavailable"),
        (|_, _| Response::status(403), "it answers 403 Forbidden"),
        (
            |_, _| Response::status(401).header("WWW-Authenticate", "Negotiate"),
            "it asks for a kind",
        ),
        (
            |_, _| Response::ok("<p>Log in").header("Content-Type", "text/html"),
            "it answers with a web page",
        ),
        (|request, _| Response::redirect(&request.target), "it redirects without end"),
        (
            |_, _| Response::redirect("file:///none"),
            "it redirects without end, or to an invalid URL",
        ),
        (
            |request, answer| match request.repeats {
                0 => answer.ending(Ending::Cut(10)),
                _ => Response { status: 206, ..whole_layer() }
                    .header("Content-Range", "bytes 99-199/200"),
            },
            "it answers with another range",
        ),
    ];
    for (fault, reason) in cases {
        let _server = network.serve("registry.test", on_layer(fault));
        let timeout = if reason == "timed out" { "1500ms" } else { "30s" };
        let ran = network.check(&[NAME, "--registry-timeout", timeout]).finds(UNVERIFIED);
        assert_eq!(
            ran.says(&format!("registry.test: {reason}")).json()["images"][0]["status"],
            "incomplete"
        );
    }
    // With no server, two names have one cause.
    let ran = network.check(&[NAME, "registry.test/other"]).finds(UNVERIFIED);
    ran.says("registry.test: cannot connect: Connection refused")
        .says("registry.test/other:latest");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn other_bytes_are_damage() {
    let network = Network::new();
    let longer: Fault =
        |_, answer| Response { sized: false, ..Response::ok(answer.body.repeat(2)) };
    for (fault, words) in [(with_changed_layer as Fault, "has changed"), (longer, "is too long")] {
        let _server = network.serve("registry.test", on_layer(fault));
        network.check(&[NAME]).finds(&["blob-corrupt"]).says(words);
    }
    let _server = network.serve("registry.test", |request, mut answer| {
        if request.path().contains("/manifests/") {
            answer.body.push(b' ');
        }
        answer
    });
    network
        .check(&[NAME])
        .finds(&["blob-corrupt"])
        .says("the manifest of registry.test/team/app:v1");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_rate_limit_is_waited_out_unless_it_is_long() {
    let network = Network::new();
    let server = network.serve(
        "registry.test",
        on_layer(|request, answer| match request.repeats {
            0 => Response::status(429).header("Retry-After", "2"),
            1 => Response::status(429).header("Retry-After", "Sun, 06 Nov 1994 08:49:37 GMT"),
            2 => Response::status(502),
            _ => answer,
        }),
    );
    let started = Instant::now();
    network.check(&[NAME]).finds(&[]);
    assert!(started.elapsed().as_secs() >= 2);
    assert_eq!(server.gets(&top()).len(), 4);
    drop(server);

    let server =
        network.serve("registry.test", |_, _| Response::status(429).header("Retry-After", "3600"));
    let ran = network.check(&["--jobs=1", NAME, "registry.test/other"]).finds(UNVERIFIED);
    ran.says("registry.test: it limits the rate of requests (429) and asks for a wait of 3600 s");
    assert_eq!(server.requests().len(), 1);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_redirect_carries_no_credential_and_is_taken_anew_on_resuming() {
    let network = Network::new();
    let _registry = network.serve("registry.test", |request, answer| {
        let link =
            format!("https://storage.test{}?signature=s3cret{}", request.path(), request.repeats);
        with_password(
            request,
            if request.is_for(&top()) { Response::redirect(link) } else { answer },
        )
    });
    network.save("hosts/registry.test/hosts.toml", "[header]\nx-key = 's3cret'\n");
    let hosts = network.node.folder().join("hosts");
    let options = [
        NAME,
        "--auth-file",
        &network.auth_file("registry.test"),
        "--hosts-dir",
        hosts.to_str().unwrap(),
    ];

    let storage = network.serve("storage.test", |request, answer| match request.repeats {
        0 => answer.ending(Ending::Cut(150_000)),
        _ => Response::status(403),
    });
    network.check(&options).finds(&[]);
    assert_eq!(ranges(&storage).len(), 1);
    for request in storage.requests() {
        let secrets = ["authorization", "x-key", "referer"].map(|name| request.header(name));
        assert_eq!(secrets, [None; 3]);
    }
    drop(storage);
    network
        .check(&options)
        .finds(UNVERIFIED)
        .says("registry.test: it points to storage.test: cannot connect");

    let storage = network.serve("storage.test", with_password);
    network.check(&options).finds(UNVERIFIED).says("it points to storage.test: it refuses access");
    assert!(storage.requests().iter().all(|request| request.header("authorization").is_none()));
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_registry_cannot_point_to_local_addresses() {
    let network = Network::new();
    for host in ["local.test", "link-local.test"] {
        let local = network.serve(host, |_, answer| answer);
        let redirect = move |request: &Request| {
            Response::redirect(format!("https://{host}{}", request.path()))
        };
        let realm = move |_: &Request| {
            Response::status(401)
                .header("WWW-Authenticate", format!(r#"Bearer realm="https://{host}/""#))
        };
        type Handler = Box<dyn Fn(&Request) -> Response + Send + Sync>;
        let faults: [Handler; 2] = [Box::new(redirect), Box::new(realm)];
        for fault in faults {
            let _registry = Server::start(&network.node, "registry.test:443", network.tls(), fault);
            network
                .check(&[NAME])
                .finds(UNVERIFIED)
                .says(&format!("{host}, a loopback or link-local address"));
        }
        assert_eq!(local.requests().len(), 0);
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn an_index_is_followed_by_platform() {
    let network = Network::new();
    let mut storage = Storage::default();
    let own = storage.blobs.add_image(&app());
    let other = storage.blobs.add_image(&app().on("s390x"));
    let index = storage.blobs.add_index(vec![other.clone(), own.clone()]);
    let storage = storage.tagged("team/app:v1", index.clone());
    let serve = |lost: &str| {
        let (storage, lost) = (storage.clone(), lost.to_owned());
        Server::start(&network.node, "registry.test:443", network.tls(), move |request| {
            if request.is_for(&lost) { Response::status(404) } else { storage.answer(request) }
        })
    };

    // A mirror that was filled for one platform lacks the others.
    let other = other["digest"].as_str().unwrap();
    let server = serve(other);
    network.check(&[NAME]).finds(&[]);
    assert_eq!(
        server.requests().len(),
        6,
        "the tag, the index, a manifest, a config and two layers"
    );
    network
        .check(&[&format!("registry.test/team/app@{}", index["digest"].as_str().unwrap())])
        .finds(&[]);
    network.check(&[NAME, "--platform", "linux/s390x"]).finds(&["platform-missing"]);
    drop(server);

    let _server = serve(&top());
    network.check(&[NAME]).finds(&["blob-missing"]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_proxy_is_used_as_go_would_use_it() {
    let network = Network::new();
    let _registry = network.serve("registry.test", |_, answer| answer);
    let proxy = Server::start(&network.node, "proxy.test:3128", None, |request| {
        // That is user:s3cret.
        let known = request.header("proxy-authorization") == Some("Basic dXNlcjpzM2NyZXQ=");
        Response::status(if known { 200 } else { 407 })
    });
    let check = |proxy: &str, exceptions: &str| {
        without_secrets(Ran::of(
            network.command(&[NAME]).env("HTTPS_PROXY", proxy).env("no_proxy", exceptions),
        ))
    };
    check("user:s3cret@proxy.test:3128", "*.test").finds(&[]);
    check("user:s3cret@proxy.test:3128", "a.test, registry.test:443").finds(&[]);
    assert_eq!(proxy.requests().len(), 0);
    check("user:s3cret@proxy.test:3128", "registry.test:5000").finds(&[]);
    assert_eq!(proxy.requests()[0].target, "registry.test:443");
    check("http://user:s3cret2@proxy.test:3128", "").finds(UNVERIFIED).says("proxy.test:3128");
    check("socks5://proxy.test:3128", "").finds(&[]);
    assert_eq!(proxy.requests().pop().unwrap().method, "SOCKS5");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn loopback_needs_no_tls_and_other_hosts_do() {
    let network = Network::new();
    let plain = |host: &str| {
        let storage = storage();
        Server::start(&network.node, host, None, move |request| storage.answer(request))
    };
    let _servers = [plain("127.0.0.1:5000"), plain("registry.test:5000")];
    network.check(&["localhost:5000/team/app:v1", "127.0.0.1:5000/team/app:v1"]).finds(&[]);
    network.check(&["registry.test:5000/team/app:v1"]).finds(UNVERIFIED).says("give --plain-http");
    network.check(&["registry.test:5000/team/app:v1", "--plain-http"]).finds(&[]);
}
