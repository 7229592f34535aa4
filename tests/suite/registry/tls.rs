//! Certificates as administrators make them. docker-registry shows them, and containerd judges.

use serde_json::json;
use testkit::registry::Distribution;

use super::{NAME, pulls::Judge};

/// `make NAME CURVE [OPTION...]` writes a key and a certificate, which has openssl's CA:TRUE.
const MAKE: &str = r#"
make() {
    key="ec -pkeyopt ec_paramgen_curve:$2"
    [[ $2 = P-* ]] || key=$2
    openssl req -x509 -newkey $key -nodes -days 2 -subj /CN=$1 -keyout $1.key -out $1.crt "${@:3}"
}
by_ca="-CA ca.crt -CAkey ca.key"
named="-addext subjectAltName=DNS:mirror.test"
"#;

enum Outcome {
    Reached,
    /// Both refuse it, and imgverify says this.
    Refused(&'static str),
    /// Only containerd reaches it.
    Unsupported(&'static str),
}
use Outcome::{Reached, Refused, Unsupported};

const UNFIT_CA: Outcome = Refused("the certificate of its CA is out of date or may not sign");

const CASES: [(&str, Outcome); 16] = [
    ("make ca P-256; make leaf P-256 $by_ca $named", Reached),
    ("make ca P-521; make leaf P-521 $by_ca $named; make client P-521 $by_ca -sha512", Reached),
    ("make ca P-384; make leaf P-384 $by_ca $named -sha512", Reached),
    (
        "make ca P-256; make leaf ed25519 $by_ca -sha512 -addext 'subjectAltName=DNS:*.test'",
        Reached,
    ),
    (
        "make ca P-256; any='-addext extendedKeyUsage=anyExtendedKeyUsage'
         make middle P-256 $by_ca $any -addext certificatePolicies=critical,1.2.3
         make leaf P-256 -CA middle.crt -CAkey middle.key $named $any; cat middle.crt >>leaf.crt",
        Reached,
    ),
    ("make leaf P-256 $named -sha1; cp leaf.crt ca.crt", Reached),
    ("make ca P-256; make leaf P-256 $named", Refused("not signed by a trusted CA")),
    (
        "make ca P-521; make leaf P-256 $by_ca $named; make ca P-521",
        Refused("a signature is not that of the trusted CA"),
    ),
    (
        "make ca P-256; make leaf P-256 $by_ca -subj /CN=mirror.test",
        Refused("has no subjectAltName"),
    ),
    (
        "make ca P-256; make leaf P-256 $by_ca -addext 'subjectAltName=DNS:*.mirror.test'",
        Refused("not valid for name"),
    ),
    (
        "make ca P-256 -addext 'nameConstraints=critical,permitted;DNS:other.test'
         make leaf P-256 $by_ca $named",
        Refused("its chain of certificates is invalid"),
    ),
    (
        "make leaf P-256 $named -addext extendedKeyUsage=clientAuth; cp leaf.crt ca.crt",
        Refused("does not allow extended key usage"),
    ),
    ("make ca P-256 -addext basicConstraints=CA:FALSE; make leaf P-256 $by_ca $named", UNFIT_CA),
    (
        "make ca P-256; make leaf P-256 $by_ca $named
         openssl x509 -in ca.crt -key ca.key -days -1 -out old.crt; mv old.crt ca.crt",
        UNFIT_CA,
    ),
    ("make ca P-256; make leaf P-256 $by_ca $named -sha1", Refused("is signed with SHA-1")),
    ("make ca rsa:1024; make leaf P-256 $by_ca $named", Unsupported("RSA key of under 2048 bits")),
];

#[test]
#[ignore = "needs root: run scripts/test"]
fn certificates_are_judged_as_containerd_judges_them() {
    let judge = Judge::start();
    let node = &judge.network.node;
    for (index, (script, outcome)) in CASES.into_iter().enumerate() {
        let folder = node.folder().join(index.to_string());
        node.sh(&format!("mkdir {folder:?}; cd {folder:?}; {MAKE} {script}")).success();
        let [ca, leaf, key, client, client_key] =
            ["ca.crt", "leaf.crt", "leaf.key", "client.crt", "client.key"]
                .map(|name| folder.join(name));
        let mut tls = json!({"certificate": leaf, "key": key});
        let mut hosts = format!("server = 'https://mirror.test'\nca = {ca:?}\n");
        if client.exists() {
            tls["clientcas"] = json!([ca]);
            hosts += &format!("client = [[{client:?}, {client_key:?}]]");
        }
        let _registry = Distribution::with_tls(node, "mirror.test:443", tls);
        judge.set_hosts(&hosts);

        // Whoever gets through TLS is asked for a login.
        let pulled = judge.ctr_pull(NAME, &[]);
        let is_refused = matches!(outcome, Refused(_));
        let expected = if is_refused { "x509: " } else { "no basic auth credentials" };
        assert!(pulled.stderr.contains(expected), "{script}: {}", pulled.stderr);
        let words = match outcome {
            Reached => "it refuses access without credentials",
            Refused(words) | Unsupported(words) => words,
        };
        let ran = judge.check(&[NAME]).finds(&["warning:unverified"]);
        assert!(ran.stdout.contains(words), "{script}: {}", ran.stdout);
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_handshake_that_cannot_work_is_named() {
    let judge = Judge::start();
    let (node, folder) = (&judge.network.node, judge.network.node.folder());
    node.sh(&format!("cd {folder:?}; {MAKE} make leaf P-521 $named")).success();
    // The server answers with no HTTP, which shows that the handshake is over.
    for (port, options, words) in [
        (1, "-tls1_2 -groups secp521r1", "the connection broke"),
        (2, "-tls1_3 -groups secp521r1", "the connection broke"),
        (3, "-tls1_2 -cipher ECDHE-ECDSA-AES128-SHA", "a kind of TLS that imgverify lacks"),
    ] {
        node.sh(&format!(
            "cd {folder:?}
             openssl s_server -rev -accept 192.0.2.2:{port} -cert leaf.crt -key leaf.key {options} &>log &
             for _ in $(seq 3000); do [ -z \"$(ss -Hlt sport = :{port})\" ] || break; sleep 0.02; done"
        ))
        .success();
        let ca = folder.join("leaf.crt");
        judge.set_hosts(&format!("server = 'https://mirror.test:{port}'\nca = {ca:?}\n"));
        judge.ctr_pull(NAME, &[]).says("malformed HTTP");
        judge.check(&[NAME]).finds(&["warning:unverified"]).says(words);
    }
}
