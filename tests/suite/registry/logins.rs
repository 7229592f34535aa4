//! Passwords, tokens and certificates.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use serde_json::json;
use testkit::{
    Ran,
    registry::{Ending, LOGIN, PASSWORD, Request, Response, Server, Tls, USER},
};

use super::{NAME, Network, storage, top, with_password, without_secrets};

const UNVERIFIED: &[&str] = &["warning:unverified"];

fn challenge(realm: &str, more: &str) -> Response {
    Response::status(401)
        .header("WWW-Authenticate", format!(r#"Bearer realm="{realm}",service="test"{more}"#))
}

/// A registry that takes only the token `s3cret`.
fn token_registry(network: &Network, realm: &'static str) -> Server {
    network.serve("registry.test", move |request, answer| match request.header("authorization") {
        Some("Bearer s3cret") => answer,
        _ => challenge(realm, ""),
    })
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn every_way_to_a_token_is_taken() {
    let network = Network::new();
    let _registry = token_registry(&network, "https://auth.test/token");
    let password = network.auth_file("registry.test");
    let identity = json!({"auths": {"registry.test": {"identitytoken": "s3cret-refresh"}}});
    let identity = network.save("identity.json", identity.to_string());
    type Accepts = fn(&Request) -> bool;
    let cases: [(&[&str], Accepts); 4] = [
        (&[], |request| {
            request.target == "/token?service=test&scope=repository%3Ateam%2Fapp%3Apull"
        }),
        (&["--auth-file", &password], |request| {
            request.body.contains("username=reader&password=s3cret+pass%26word")
        }),
        (&["--auth-file", &password], |request| {
            request.header("authorization") == Some(&format!("Basic {LOGIN}"))
        }),
        (&["--auth-file", &identity], |request| {
            request.body.contains("grant_type=refresh_token&refresh_token=s3cret-refresh")
        }),
    ];
    for (options, accepts) in cases {
        let service = network.serve("auth.test", move |request, _| match request.method.as_str() {
            "POST" if accepts(request) => {
                Response::ok(r#"{"access_token": "s3cret", "expires_in": 300}"#)
            }
            "GET" if accepts(request) => Response::ok(r#"{"token": "s3cret"}"#),
            "POST" => Response::status(404),
            _ => Response::status(401),
        });
        network.check(&[&[NAME], options].concat()).finds(&[]);
        assert_eq!(service.requests().iter().filter(|request| accepts(request)).count(), 1);
    }

    for (answer, reason) in [
        (Response::status(401), "it refuses the credentials of"),
        (Response::ok("s3cret"), "its token service gave no token"),
        (Response::status(500), "it points to auth.test: it answers 500"),
    ] {
        let _service = network.serve("auth.test", move |_, _| answer.clone());
        network.check(&[NAME, "--auth-file", &password]).finds(UNVERIFIED).says(reason);
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_token_that_expires_is_renewed_even_within_a_layer() {
    let network = Network::new();
    let epoch = Arc::new(AtomicUsize::new(0));
    let now = epoch.clone();
    let service = network.serve("auth.test", move |_, _| {
        Response::ok(json!({"token": format!("s3cret{}", now.load(Ordering::SeqCst))}).to_string())
    });
    let _registry = network.serve("registry.test", move |request, answer| {
        if request.header("authorization")
            != Some(&format!("Bearer s3cret{}", epoch.load(Ordering::SeqCst)))
        {
            return challenge("https://auth.test/", r#",error="invalid_token""#);
        }
        if request.is_for(&top()) {
            epoch.fetch_add(1, Ordering::SeqCst);
        }
        answer.ending(Ending::Cut(150_000))
    });
    network.check(&[NAME, "--jobs=1"]).finds(&[]);
    assert_eq!(service.requests().len(), 3, "at the start, on resuming, and for the other layer");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_credential_goes_only_to_its_own_host() {
    let network = Network::new();
    let options = [NAME, "--auth-file", &network.auth_file("registry.test")];
    let registry = token_registry(&network, "http://auth.test/token");
    let service = Server::start(&network.node, "auth.test:80", None, |_| Response::status(401));
    network.check(&options).finds(UNVERIFIED).says("auth.test has no TLS");
    assert_eq!(service.requests().len(), 0);
    drop(registry);

    let mirror = network.serve("mirror.test", with_password);
    let registries =
        network.save("registries.yaml", "mirrors: {registry.test: {endpoint: [mirror.test]}}");
    let ran = network.check(&[&options[..], &["--registries", &registries]].concat());
    ran.finds(UNVERIFIED).says("mirror.test: it refuses access without credentials");
    assert!(mirror.requests().iter().all(|request| request.header("authorization").is_none()));
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn logins_come_from_secrets_helpers_and_the_callers_docker() {
    let network = Network::new();
    let registry = network.serve("registry.test", with_password);
    let config = |password: &str| json!({"auths": {"https://registry.test": {"username": USER, "password": password}}});
    let secret = json!({"kind": "Secret", "stringData": {".dockerconfigjson": config(PASSWORD).to_string()}});
    let secret = network.save("secret.json", secret.to_string());
    let wrong = network.save("wrong.json", config("s3cret2").to_string());
    network.check(&[NAME, "--auth-file", &wrong, "--auth-file", &secret]).finds(&[]);

    let before = registry.requests().len();
    let ran =
        network.check(&[NAME, "registry.test/team/app:v2", "--jobs=1", "--auth-file", &wrong]);
    ran.finds(UNVERIFIED).says(&format!("it refuses the credentials of {wrong}"));
    assert_eq!(registry.requests().len() - before, 2, "a refused password is sent once");

    network.save(
        "home/.docker/config.json",
        r#"{"auths": {"registry.test": {}}, "credsStore": "test"}"#,
    );
    network.check(&[NAME]).finds(UNVERIFIED).says("docker-credential-test cannot be run");
    let answer = json!({"Username": USER, "Secret": PASSWORD});
    let helper = format!(
        "#!/bin/sh\necho s3cret >&2\n[ \"$1 $(cat)\" = 'get registry.test' ] && echo '{answer}'\n"
    );
    let helper = network.save("docker-credential-test", helper);
    network.node.sh(&format!("chmod 755 {helper}")).success();
    let mut command = network.command(&[NAME]);
    let path = format!("/run/built:/usr/bin:{}", network.node.folder().display());
    without_secrets(Ran::of(command.env("PATH", path))).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn certificates_are_checked_and_shown() {
    let network = Network::new();
    let file = |name: &str| network.certificates.path(name);
    let serve = |host: &str, name: &str, needs_client: bool| {
        let (tls, storage) = (Tls::new(&network.certificates, name, needs_client), storage());
        Server::start(&network.node, host, Some(tls), move |request| storage.answer(request))
    };
    let hosts = network.node.folder().join("hosts").display().to_string();
    let check = |settings: String| {
        network.save("hosts/_default/hosts.toml", settings);
        without_secrets(Ran::of(&mut network.untrusting(&[NAME, "--hosts-dir", &hosts])))
    };

    let server = serve("registry.test:443", "server", true);
    let ca = format!("ca = {:?}\n", file("ca.crt"));
    let client =
        |name: &str, key: &str| format!("[{:?}, {:?}]", file(&format!("{name}.crt")), file(key));
    check(String::new()).finds(UNVERIFIED).says("not signed by a trusted CA");
    check(ca.clone()).finds(UNVERIFIED).says("it asks for a client certificate");
    check(format!(
        "{ca}client = [{}, {}]",
        client("own", "own.key"),
        client("client", "client.key")
    ))
    .finds(&[]);
    check(format!("{ca}client = [{}]", client("client", "own.key")))
        .finds(UNVERIFIED)
        .says("is not the key of");
    check("ca = 'absent.crt'".into()).finds(UNVERIFIED).says("_default/absent.crt: No such file");
    // Docker's layout.
    let [ca, certificate, key] = ["ca.crt", "client.crt", "client.key"].map(file);
    let copy = format!("cd {hosts}/_default; cp {ca} {key} .; cp {certificate} client.cert");
    network.node.sh(&copy).success();
    check(String::new()).finds(&[]);
    drop(server);

    let _servers =
        [serve("registry.test:443", "own", false), serve("mirror.test:443", "own", false)];
    let own = format!("ca = {:?}\n", file("own.crt"));
    check(format!("ca = {ca:?}")).finds(UNVERIFIED).says("not signed by a trusted CA");
    check(own.clone()).finds(&[]);
    check(format!("server = 'mirror.test'\n{own}")).finds(UNVERIFIED).says("not valid for name");
    check("server = 'mirror.test'\nskip_verify = true".into()).finds(&[]);
}
