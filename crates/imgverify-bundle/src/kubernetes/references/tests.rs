use crate::kubernetes::Manifests;

/// The images that are found in `body`, as the fields of a custom resource.
fn found(body: &str) -> Vec<String> {
    let text = format!("apiVersion: example.test/v1\nkind: Thing\nmetadata: {{name: t}}\n{body}\n");
    let manifests = Manifests::parse("t.yaml", &text).unwrap();
    let uses = manifests.other_uses(&[]);
    uses.iter().map(|each| each.image.as_str().replace("docker.io/", "")).collect()
}

#[test]
fn references_are_found() {
    let digest = format!("sha256:{}", "a".repeat(64));
    let pinned = format!("r.test/a@{digest}");
    for (body, image) in [
        ("image: r.test/a:1", "r.test/a:1"),
        ("image: redis:7", "library/redis:7"),
        ("image: amazonlinux:2023", "library/amazonlinux:2023"),
        ("imageUrl: r.test/a:1", "r.test/a:1"),
        ("worker: 1.dkr.ecr.r.amazonaws.com/a:f00", "1.dkr.ecr.r.amazonaws.com/a:f00"),
        ("imageName: r.test:5000/a:16", "r.test:5000/a:16"),
        ("CSIImage: o/a:edge", "o/a:edge"),
        ("image: r.test/a", "r.test/a"),
        ("image: r.test/a\nversion: v2", "r.test/a:v2"),
        ("image: r.test/a:v1\nversion: v2", "r.test/a:v1"),
        ("image: r.test/a\nversion: '>=2'", "r.test/a"),
        ("baseImage: o/a\nversion: v2", "o/a:v2"),
        ("image: busybox\ntag: '1.36'", "library/busybox:1.36"),
        ("image: {repository: busybox, tag: 1}", "library/busybox:1"),
        ("image: {registry: r.test, repository: o/a, tag: v1}", "r.test/o/a:v1"),
        ("image: {registry: x.test, repository: r.test/a, tag: v1}", "r.test/a:v1"),
        ("image: {repository: r.test/o, name: a, tag: v1}", "r.test/o/a:v1"),
        ("image: {name: o/a, tag: v1}", "o/a:v1"),
        ("image: {repository: o/a, tag: ''}", "o/a"),
        ("agent: {repository: o/a, tag: v1}", "o/a:v1"),
        ("agent: {repository: r.test/o, image: a, version: v1}", "r.test/o/a:v1"),
        ("repo: o/source\nimage: golang:1.22", "library/golang:1.22"),
        ("images: {agent: 'busybox:1.36'}", "library/busybox:1.36"),
        ("images: {agent: {name: o/a, version: v1}}", "o/a:v1"),
        ("registry: {image: 'o/a:1'}", "o/a:1"),
        ("steps: [{image: alpine}]", "library/alpine:latest"),
        (&format!("image: {{repository: r.test/a, tag: v1, digest: '{digest}'}}"), &pinned),
        (&format!("anything: {pinned}"), &pinned),
        ("args: [--engine-image, 'o/a:1']", "o/a:1"),
        ("args: ['--engine-image=a:1']", "library/a:1"),
        ("args: ['--reloader=r.test/o/a:v0.9']", "r.test/o/a:v0.9"),
        ("args: ['--sidecar=o/a:v1.30.1']", "o/a:v1.30.1"),
        ("args: ['--set=agent.image=o/a:edge']", "o/a:edge"),
        ("args: ['kubectl run --image a:1 x']", "library/a:1"),
        ("args: ['--image=$(R)/a:1']\nenv: [{name: R, value: r.test}]", "r.test/a:1"),
        ("env: [{name: SECRET_STORE_IMAGE, value: 'o/a:1'}]", "o/a:1"),
        ("env: [{name: RELATED_IMAGE_AUTH, value: 'a:1'}]", "library/a:1"),
        ("env: [{name: AGENT, value: 'quay.io/o/a:edge'}]", "quay.io/o/a:edge"),
        ("env: [{name: KAFKA_IMAGES, value: \"3.9=r.test/a:x\\n\"}]", "r.test/a:x"),
        ("template: {metadata: {annotations: {x.test/proxyImage: 'o/a:1'}}}", "o/a:1"),
        ("pod: |\n  spec:\n    containers:\n    - image: busybox", "library/busybox:latest"),
        (r#"config: '{"helper":{"image":"o/a:1"}}'"#, "o/a:1"),
        ("toml: |\n  [cri]\n  sandbox_image = \"pause:3\"", "library/pause:3"),
        ("template: |\n  {{ if .x }}\n  - image: a:1\n  {{ end }}", "library/a:1"),
    ] {
        assert_eq!(found(body), [image], "{body}");
    }
}

/// `env` with the variables of `pairs`, which is `NAME=VALUE NAME=VALUE`.
fn env(pairs: &str) -> String {
    let pairs = pairs.split(' ').filter_map(|pair| pair.split_once('='));
    let items: Vec<_> =
        pairs.map(|(name, value)| format!("{{name: {name}, value: '{value}'}}")).collect();
    format!("env: [{}]", items.join(", "))
}

#[test]
fn parts_with_one_stem_are_joined() {
    for (body, images) in [
        (&*env("A_IMAGE=o/a B_IMAGE_TAG=2 A_IMAGE_TAG=1 B_IMAGE=o/b"), "o/a:1 o/b:2"),
        (&env("A_IMAGE_REGISTRY=r.test A_IMAGE_REPOSITORY=o/a A_IMAGE_TAG=1"), "r.test/o/a:1"),
        (&env("IMAGE_REGISTRY=r.test IMAGE_REPOSITORY=a IMAGE_TAG=1"), "r.test/a:1"),
        (&env("A_IMAGE_REPOSITORY=r.test/o/a A_VERSION=1.9"), "r.test/o/a:1.9"),
        (&env("WORKER_CONTAINER_REPOSITORY=o/a WORKER_CONTAINER_TAG=edge"), "o/a:edge"),
        (&env("DB_IMAGE=server DB_REPO_URL=quay.io/o"), "quay.io/o/server"),
        (&env("A_IMAGE=busybox A_IMAGE_TAG=1.36"), "library/busybox:1.36"),
        (&env("V=2 A_IMAGE=o/a A_TAG=$(V)"), "o/a:2"),
        (&env("A_IMAGE=o/a A_SHA=0123abc A_TAG=1"), "o/a:1"),
        (&env("A_IMAGE=o/a A_INIT_TAG=1 VERSION=2"), "o/a"),
        ("args: [--a-image-repository=r.test/a, --a-image-tag, v1]", "r.test/a:v1"),
        ("args: [--a-base-image=r.test/o/a, --a-tag=v1]", "r.test/o/a:v1"),
        ("args: ['run --image o/a --image-tag v1']", "o/a:v1"),
        (
            "data: {a.repository: ghcr.io/o/a, a.tag: '0.7.0', a.dbRepository: ghcr.io/o/db}",
            "ghcr.io/o/a:0.7.0",
        ),
        ("image: o/a\ndefaultImageVersion: v2", "o/a:v2"),
        ("agentImage: o/a\nagentImageTag: v2\ntag: v3", "o/a:v2"),
        ("ini: |\n  [a]\n  image = o/a\n  tag = 1\n  [b]\n  image = o/b\n  tag = 2", "o/a:1 o/b:2"),
        ("sh: |\n  export A_REGISTRY=r.test\n  export A_IMAGE=\"o/a:1\"", "r.test/o/a:1"),
    ] {
        assert_eq!(found(body).join(" "), images, "{body}");
    }
}

#[test]
fn a_shared_registry_is_that_of_names_with_no_host() {
    for (body, images) in [
        ("base: r.test/o\nparts: {x: {image: a, tag: v1, match: [{image: b}]}}", "r.test/o/a:v1"),
        ("registry: r.test\nimages: {a: 'o/a:1', b: 'x.test/b:1'}", "r.test/o/a:1 x.test/b:1"),
        ("repository: quay.io/o\ntag: v1\na: {image: a}", "quay.io/o/a:v1"),
        ("repository: r.test/o\nimage: a:1", "r.test/o/a:1"),
        ("global: {imageRegistry: r.test}\na: {image: {repository: o/a, tag: 1}}", "r.test/o/a:1"),
        ("global: {image: {registry: r.test}}\na: {image: a, version: v1}", "r.test/a:v1"),
        ("global: {hub: o, tag: v1, variant: slim, proxy: {image: a}}", "o/a:v1-slim"),
        ("registry: x.test\na: {registry: r.test, b: {image: 'a:1'}}", "r.test/a:1"),
        ("a: {registry: r.test}\nb: {image: 'o/b:1'}", "o/b:1"),
        (
            "image: {registry: r.test, repository: a, tag: 1}\nb: {image: 'o/b:1'}",
            "r.test/a:1 o/b:1",
        ),
        ("registry: consul\na: {image: 'o/a:1'}", "o/a:1"),
        ("registry: r.test\nsteps: [{image: 'o/a:1'}]", "o/a:1"),
        (&env("REGISTRY=r.test/o A_IMAGE_NAME=a A_IMAGE_TAG=2"), "r.test/o/a:2"),
        (&env("CSI_REGISTRY=r.test CSI_A_IMAGE=a:1 B_IMAGE=o/b:1"), "o/b:1 r.test/a:1"),
        (&env("A_REPO_URL=quay.io/o A_B_IMAGE=p/b:1"), "p/b:1"),
        (&env("SCHEMA_REGISTRY=r.test:8081 A_IMAGE=o/a:1"), "o/a:1"),
        (&(env("IMAGE_REGISTRY=r.test") + "\nargs: ['--a-image=o/a:1']"), "r.test/o/a:1"),
    ] {
        assert_eq!(found(body).join(" "), images, "{body}");
    }
}

#[test]
fn other_parts_are_not_joined() {
    for body in [
        &*env("GIT_REPO=o/a GIT_TAG=v1.2.3"),
        &env("CONFIG_REPO=git.test/o/a CONFIG_TAG=v1.2.3"),
        &env("REGISTRY=r.test PLUGIN_REPO=o/a PLUGIN_TAG=v1.2.3"),
        &env("CHART_REPO=ghcr.io/o/a CHART_TAG=1.2.3"),
        &env("IMAGE_REPOSITORY=r.test/team IMAGE_TAG=v1"),
        &env("A_IMAGE_REPOSITORY=quay.io/team A_IMAGE_TAG=v1"),
        &env("A_IMAGE_REPOSITORY=o/a A_IMAGE_TAG=v1 A_ENABLED=false"),
        &env("IGNORED_IMAGE=o/a IGNORED_IMAGE_TAG=v1"),
        &env("OS_IMAGE=ubuntu OS_VERSION=22.04 VM_IMAGE=debian VM_TAG=prod"),
        "env: [{name: A_IMAGE_REGISTRY, valueFrom: {}}, {name: A_IMAGE_REPO, value: o/a}, {name: A_TAG, value: v1}]",
        "sh: |\n  IMAGE=o/a; TAG=1; run\n  IMAGE=o/b; TAG=2; run",
        "hub: r.test\ntag: v1",
    ] {
        assert_eq!(found(body), [""; 0], "{body}");
    }
}

#[test]
fn other_values_are_not_images() {
    for body in [
        "redis: redis:6379",
        "args: ['--redis=redis:6379', '--listen', '0.0.0.0:8080', '--peer=ns/db:5432']",
        "args: ['--taint=node-role.kubernetes.io/master:NoSchedule', 'nvidia.com/gpu:1']",
        "args: ['--label=app.kubernetes.io/version:1.2.3', 'ns/dns:10.0.0.10']",
        "args: ['--image-gc', '--time=12:30', '--image-pull-policy', Always]",
        "args: ['--password', 'r.test/a:1.2']",
        "url: https://r.test/a:1.2?image=a:1",
        "image: https://r.test/a.png",
        "image: img/logo.png",
        "image: ubuntu\nversion: '22.04'",
        "image: projects/p/global/images/i",
        "image: db.example.test:5432",
        "image: true",
        "image: redis:6379",
        "env: [{name: IMAGE_URL, value: cdn.example.test/assets}]",
        "args: ['--from=bucket/key:2024.01', '--model=meta/llama:3.1.0']",
        "env: [{name: IMAGE_SERVICE, value: 'images:8080'}]",
        "env: [{name: IMAGE_REGISTRY, value: 'r.test/team'}]",
        "env: [{name: IMAGE_LOGIN, value: 'admin:hunter2'}]",
        "env: [{name: IMAGE_PULL_LOGIN, value: 'admin:1.pass'}]",
        "env: [{name: IMAGE_REGISTRY_USERPASS, value: 'a/b:1.2'}]",
        "env: [{name: IMAGE_REGISTRY_ACCESS, value: 'admin:v3rySecret'}]",
        "env: [{name: IMAGE_PROXY_URL, value: 'imgproxy.svc/resize:8080'}]",
        "args: [--image-registry-creds=robot/ci:Hunter2, --creds, 'team/bob:1.2.3pass']",
        "env: [{name: IMAGE_DB_PASSWORD, value: 'a/b:1.2'}]",
        "env: [{name: HOOK, value: 'api.example.test/bot123:AAsecret'}]",
        "env: [{name: DB, value: 'user:pass@db.test/app:1.2'}]",
        "source: {repository: github.com/o/a, tag: v1.0}",
        "source: {repository: 'https://r.test/o/a', tag: v1.0}",
        "source: {repository: o/a, chart: c, tag: v1.0}",
        "source: {repository: o/a, version: v1.0}",
        "imageRepository: registry.k8s.io",
        "agent: {enabled: false, image: {repository: r.test/a, tag: v1}}",
        "containers: [app, sidecar]",
        "exemptImages: ['r.test/a:1.2']",
        "description: such as quay.io/o/a:v1",
        "script: |\n  # was quay.io/o/a:v1\n  echo image a:b",
        "status: {image: 'r.test/a:1'}",
        "nested: {kind: Secret, metadata: {}, stringData: {image: 'r.test/a:1'}}",
        r#"x: {metadata: {annotations: {last-applied: '{"image":"r.test/a:1"}'}}}"#,
    ] {
        assert_eq!(found(body), [""; 0], "{body}");
    }
}
