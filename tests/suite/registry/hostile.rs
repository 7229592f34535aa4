//! A registry gets no secret into a report, and no endless work out of a run.

use serde_json::json;
use testkit::{
    archive::MANIFEST,
    registry::{Ending, Request, Response},
};

use super::{NAME, Network, app, top};

const TOKEN: &str = "s3cret-token";

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_token_that_comes_back_is_not_printed() {
    let network = Network::new();
    let echoes: [fn(Response) -> Response; 5] = [
        |answer| Response::ok(answer.body).header("Content-Type", format!("Bearer {TOKEN}")),
        |answer| Response::ok(answer.body).header("Content-Type", &TOKEN[..8]),
        |_| Response::redirect(format!("https://{TOKEN}.test/")),
        |_| {
            let challenge = format!(r#"Bearer realm="https://{TOKEN}.test/""#);
            Response::status(401).header("WWW-Authenticate", challenge)
        },
        |_| {
            let config = json!({"mediaType": TOKEN, "digest": TOKEN, "size": 1});
            Response::ok(json!({"config": config}).to_string()).header("Content-Type", MANIFEST)
        },
    ];
    for echo in echoes {
        let server = network.serve("registry.test", move |request, answer| {
            if request.path() == "/token" {
                Response::ok(json!({"token": TOKEN}).to_string())
            } else if request.header("authorization").is_none() {
                let challenge = r#"Bearer realm="https://registry.test/token""#;
                Response::status(401).header("WWW-Authenticate", challenge)
            } else if request.path().ends_with("/app/manifests/v1") {
                echo(answer)
            } else {
                answer
            }
        });
        // `check` fails if the output has the token.
        assert!([1, 3].contains(&network.check(&[NAME]).status));
        assert!(server.requests().iter().any(|request| request.header("authorization").is_some()));
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_download_that_barely_advances_ends() {
    let (network, layer) = (Network::new(), app().layers[1].1.clone());
    for knows_ranges in [true, false] {
        let (top, layer) = (top(), layer.clone());
        let digest = top.clone();
        let server = network.serve("registry.test", move |request: &Request, answer| {
            // This ends the test, should the program go on.
            if !request.is_for(&digest) || request.repeats > 150 {
                answer
            } else if knows_ranges {
                answer.ending(Ending::Cut(1))
            } else {
                Response::ok(layer.clone()).ending(Ending::Cut(100_000 + request.repeats))
            }
        });
        network.check(&[NAME]).finds(&["warning:unverified"]).says("the connection broke");
        assert!(server.gets(&top).len() <= if knows_ranges { 101 } else { 20 });
    }
}
