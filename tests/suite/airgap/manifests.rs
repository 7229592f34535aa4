//! Which images `--manifests` demands, and what it says it could not look into.

use imgverify::{Manifests, Platform};
use serde_json::{Value, json};
use testkit::{Archive, Ran, archive::save, image::digest};

use super::archives::{folder, image};
use crate::imgverify;

/// Checks the folder `m`, which holds `files`, against `example.test/a` at `v1` and `latest`.
fn check_files(files: &[(&str, &str)], options: &[&str]) -> Ran {
    let folder = folder();
    let latest = image("b").named("example.test/a:latest");
    Archive::oci(&[&image("a"), &latest]).save(&folder, "a.tar");
    for (name, text) in files {
        save(&folder, &format!("m/{name}"), text);
    }
    let arguments = ["airgap", "a.tar", "--format", "json", "--manifests", "m"];
    Ran::of(imgverify().current_dir(&folder).args(arguments).args(options))
}

fn check(text: &str) -> Ran {
    check_files(&[("a.yaml", text)], &[])
}

fn pod(image: &str, rest: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: p}}\nspec:\n  containers:\n  - name: c\n    image: {image}\n{rest}"
    )
}

fn good() -> String {
    pod("example.test/a:v1", "")
}

fn lines(finding: &Value) -> Vec<u64> {
    let users = finding["containers"].as_array().unwrap();
    users.iter().map(|user| user["line"].as_u64().unwrap()).collect()
}

#[test]
fn objects_joined_without_a_separator_are_both_checked() {
    let joined = pod("absent:1", "") + &good();
    let report = check(&joined).finds(&["image-missing", "warning:unverified"]).says("---");
    assert_eq!(report.finding("unverified")["line"], 8);
    assert_eq!(report.json()["totals"]["containers"], 2);

    // kubectl would drop the first, whatever it is.
    let service = "apiVersion: v1\nkind: Service\nmetadata: {name: s}\n";
    check(&(service.to_owned() + &good())).finds(&["warning:unverified"]);
    let indented = joined.replace('\n', "\n  ");
    check(&format!("kind: List\nitems:\n- {indented}"))
        .finds(&["image-missing", "warning:unverified"]);
}

#[test]
fn a_repeated_key_is_named_by_what_it_drops() {
    let again = |rest: &str| check(&pod("absent:1", rest));
    again("    name: d\n    image: example.test/a:v1\n").finds(&["warning:unverified"]);
    again("  containers: [{image: 'example.test/a:v1'}]\n").finds(&["warning:unverified"]);
    let json =
        r#"{"kind":"Pod","spec":{"containers":[{"image":"x:1","image":"example.test/a:v1"}]}}"#;
    check(json).finds(&["warning:unverified"]);

    let harmless = "    imagePullPolicy: Always\n    imagePullPolicy: Never\n";
    check(&pod("example.test/a:v1", harmless)).finds(&[]).says("repeated key at m/a.yaml:9");
    let labels = good().replace("name: p", "name: p, labels: {image: a, image: b}");
    assert!(!check(&labels).finds(&[]).stdout.contains("repeat"));
}

#[test]
fn a_finding_names_the_kind_file_and_line() {
    let text = "\
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: ops}
spec:
  template:
    spec:
      containers:
      - name: main
        image: absent:1
        args:
        - --helper-image
        - example.test/helper:v1
        - --own-image=absent:1
        - --database=db:5432
        env:
        - {name: PASSWORD, value: 'admin:SECRET'}
---
kind: ConfigMap
metadata: {name: templates}
data:
  block: |
    spec:
      containers:
      - image: example.test/helper:v1
  quoted: \"spec:\\n  containers:\\n  - image: example.test/helper:v1\\n\"
";
    let report = check(text).finds(&["image-missing", "warning:image-referenced"]);
    let missing = report.finding("image-missing");
    assert_eq!(
        missing["containers"][0],
        json!({"kind": "DaemonSet", "namespace": "ops", "pod": "agent", "name": "main", "file": "m/a.yaml", "line": 10})
    );
    assert_eq!(lines(&missing), [10, 14]);
    assert_eq!(lines(&report.finding("image-referenced")), [25, 26, 13]);
    assert!(!report.stdout.contains("SECRET") && !report.stdout.contains("db:5432"));

    let object = r#"{"kind":"Pod","note":"\ud83d\ude00","spec":{"containers":[
        {"image":"absent:1"}]}}"#;
    let report = check(&format!("{object}\n\n{object}")).finds(&["image-missing"]);
    assert_eq!(lines(&report.finding("image-missing")), [2, 5]);
}

#[test]
fn a_custom_resource_needs_its_images() {
    let resource = |spec: &str| format!("kind: Prometheus\nmetadata: {{name: p}}\nspec: {spec}\n");
    check(&resource("{image: 'example.test/a:v1'}")).finds(&[]);
    check(&resource("{image: example.test/a}")).finds(&[]);
    check(&resource("{image: example.test/b}")).finds(&["warning:image-referenced"]);
    check(&resource("{image: 'example.test/a:v1', imagePullPolicy: Always}"))
        .finds(&["warning:pull-forced"]);

    let text = resource("{image: 'example.test/a:v2', containers: [{image: 'example.test/a:v1'}]}");
    let with = |options: &[&str]| check_files(&[("a.yaml", &text)], options);
    with(&[]).finds(&["warning:image-referenced"]).says("the same repository");
    with(&["--deny", "image-referenced"]).finds(&["image-referenced"]);
    with(&["--allow", "image-referenced=example.test/a"]).finds(&["note:image-referenced"]);
}

#[test]
fn a_split_name_is_joined_and_a_doubtful_one_may_be_either() {
    let resource =
        |spec: &str| check(&format!("kind: X\nmetadata: {{name: x}}\nspec: {{{spec}}}\n"));
    let absent = ["warning:image-referenced"];
    resource("base: example.test, x: {image: a, tag: v1}").finds(&[]);
    resource("base: example.test, x: {image: a, tag: v2}").finds(&absent).says("example.test/a:v2");
    resource("base: other.test, x: {image: a, tag: v1}").finds(&absent).says("other.test/a:v1");
    resource("xImage: example.test/a, xImageTag: v1").finds(&[]);
    resource("xImage: example.test/a, xImageTag: v2").finds(&absent);

    // The operator may know the registry of a bare name, but a repository is a whole name.
    resource("image: a, tag: v1").finds(&[]);
    resource("image: a, tag: v2").finds(&absent);
    resource("image: {repository: a, tag: v1}").finds(&absent);

    // A port is no tag.
    let ported = image("a").named("example.test:5000/a:v1");
    let check_with = |image, spec: &str| {
        let folder = folder();
        Archive::oci(&[image]).save(&folder, "a.tar");
        save(&folder, "m.yaml", format!("kind: X\nmetadata: {{}}\nspec: {{{spec}}}\n"));
        let arguments = ["airgap", "a.tar", "--format=json", "--manifests=m.yaml"];
        Ran::of(imgverify().current_dir(&folder).args(arguments))
    };
    check_with(&ported, "image: 'example.test:5000/a', tag: v1").finds(&[]);
    check_with(&ported, "image: 'example.test:5000/a', tag: v2").finds(&absent);

    // The operator may push to that registry, and run the image as it is written.
    let on_hub = image("a").named("docker.io/o/a:v1");
    check_with(&on_hub, "registry: r.test, builder: {image: 'o/a:v1'}").finds(&[]);
}

#[test]
fn an_upgrade_plan_needs_the_image_of_its_version() {
    let plan = |spec: &str| {
        let head = "apiVersion: upgrade.cattle.io/v1\nkind: Plan\nmetadata: {name: k3s}";
        format!("{head}\nspec: {{{spec}}}\n")
    };
    let upgrade = |rest: &str| plan(&format!("upgrade: {{image: example.test/a}}, {rest}"));
    check(&upgrade("version: v1")).finds(&[]);
    check(&upgrade("version: v1, channel: 'https://example.test/stable'")).finds(&[]);
    check(&upgrade("version: v1.33.4+k3s1")).finds(&["image-missing"]).says("a:v1.33.4-k3s1");
    check(&upgrade("version: v1, prepare: {image: o/b}")).finds(&["image-missing"]).says("o/b:v1");
    check(&plan("version: v2, upgrade: {image: 'example.test/a:v1'}")).finds(&[]);
    check(&upgrade("channel: 'https://example.test/stable'")).finds(&["note:unverified"]);
    check(&upgrade("version: '${K3S}'")).finds(&["warning:unverified"]);

    let windows = "{key: kubernetes.io/os, operator: In, values: [windows]}";
    check(&upgrade(&format!("version: v2, nodeSelector: {{matchExpressions: [{windows}]}}")))
        .finds(&[]);
    check(&upgrade("version: v2").replace("upgrade.cattle.io", "example.test")).finds(&[]);
}

#[test]
fn what_cannot_be_looked_into_is_named() {
    let chart = "apiVersion: helm.cattle.io/v1\nkind: HelmChart\nmetadata: {name: traefik}\n";
    check(chart).finds(&["warning:unverified"]).says("HelmChart traefik");
    let allowing = |name: &str| check_files(&[("a.yaml", chart)], &["--allow", name]);
    allowing("unverified=traefik").finds(&["note:unverified"]);
    allowing("unverified=other").finds(&["warning:unverified"]);
    check(&format!("{chart}spec:\n  valuesContent: |\n    image: {{repository: o/a, tag: v1}}\n"))
        .finds(&["warning:image-referenced", "warning:unverified"]);

    for image in ["'{{ .Values.image }}'", "a:{{ .Values.tag }}", "${IMAGE}"] {
        check(&pod(image, "")).finds(&["warning:unverified"]).says("placeholder");
    }
    check(&pod("example.test/a:v1", "    args: [--image=$(FROM_CLUSTER)]\n"))
        .finds(&["warning:unverified"]);

    let kustomize =
        |text: &str| check_files(&[("a.yaml", &good()), ("kustomization.yaml", text)], &[]);
    kustomize("resources: [a.yaml]").finds(&[]);
    kustomize("images: [{name: example.test/a, newTag: v2}]").finds(&["warning:unverified"]);
}

#[test]
fn a_template_is_named_and_the_other_files_are_checked() {
    for template in [
        pod("{{ .Values.image }}", ""),
        format!("{{{{- if .Values.on }}}}\n{}{{{{- end }}}}\n", good()),
        format!("{{{{/*\nA comment\n*/}}}}\n{}", good()),
        format!("{{% if on %}}\n{}{{% endif %}}\n", good()),
    ] {
        check_files(&[("a.yaml", &template), ("b.yaml", &pod("absent:1", ""))], &[])
            .finds(&["image-missing", "warning:unverified"])
            .says("m/a.yaml is an unrendered template");
    }
    check("text: '{{ $labels.pod }}'\nlist: [a\nkey: b: c\n").exits(2).says("not valid YAML");
}

#[test]
fn slips_of_typing_and_pasting_are_named() {
    for slip in ["  container:", "\u{a0}\u{a0}containers:"] {
        let broken = good().replace("  containers:", slip);
        check(&format!("{}---\n{broken}", good()))
            .finds(&["warning:unverified"])
            .says("indentation");
    }
    check(&good().replace("kind: ", "kind:\u{a0}")).exits(2).says("no-break space");
    check(&format!("```yaml\n{}```\n", good())).exits(2).says("Markdown fence");
    check("// a pod\n{\n\"kind\": \"Pod\"\n}").exits(2).says("comment");
}

#[test]
fn pods_that_never_run_here_are_left_out() {
    let hook = |hooks: &str| {
        let annotated = format!("name: p, annotations: {{helm.sh/hook: '{hooks}'}}");
        check(&pod("absent:1", "").replace("name: p", &annotated))
    };
    hook("test").finds(&[]).says("without 1 Helm test object");
    hook("test-success").finds(&[]);
    hook("post-install, test").finds(&["image-missing"]);

    let affinity = |terms: &str| {
        format!(
            "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{terms}]}}}}}}"
        )
    };
    let term = |key: &str, operator: &str, value: &str| {
        format!("{{matchExpressions: [{{key: {key}, operator: {operator}, values: [{value}]}}]}}")
    };
    let on_arm = term("kubernetes.io/arch", "In", "arm64");
    for (placement, on_amd64, on_arm64) in [
        ("nodeSelector: {kubernetes.io/os: windows}".into(), false, false),
        ("nodeSelector: {kubernetes.io/os: linux, disk: ssd}".into(), true, true),
        ("nodeSelector: {beta.kubernetes.io/arch: arm64}".into(), false, true),
        ("os: {name: windows}".into(), false, false),
        (affinity(&on_arm), false, true),
        (affinity(&term("kubernetes.io/arch", "NotIn", "arm64")), true, false),
        (affinity(&format!("{on_arm}, {}", term("zone", "In", "a"))), true, true),
    ] {
        let text = pod("a:1", &format!("    args: ['--image=b:1']\n  {placement}\n"));
        let manifests = Manifests::parse("a.yaml", &text).unwrap();
        for (platform, runs) in [("linux/amd64", on_amd64), ("linux/arm64", on_arm64)] {
            let images = manifests.images(&[platform.parse::<Platform>().unwrap()]);
            assert_eq!(images.len(), if runs { 2 } else { 0 }, "{placement} on {platform}");
        }
    }
    check(&pod("absent:1", "  nodeSelector: {kubernetes.io/os: windows}\n"))
        .finds(&["warning:unverified"])
        .says("without 1 container for other platforms");
    let elsewhere = pod("absent:1", "  nodeSelector: {kubernetes.io/os: windows}\n");
    check(&format!("{}---\n{elsewhere}", good()))
        .finds(&[])
        .says("without 1 container for other platforms");
}

#[test]
fn latest_beside_a_digest_and_a_volumes_policy_force_a_pull() {
    let folder = folder();
    let path = Archive::oci(&[&image("a")]).save(&folder, "a.tar");
    let index = Ran::of(std::process::Command::new("tar").arg("-xOf").arg(&path).arg("index.json"));
    let index: Value = serde_json::from_str(&index.stdout).unwrap();
    let target = index["manifests"][0]["digest"].as_str().unwrap();
    check(&pod(&format!("example.test/a:latest@{target}"), "")).finds(&["warning:pull-forced"]);
    check(&pod(&format!("example.test/a:v1@{target}"), "")).finds(&[]);
    check(&pod(&format!("example.test/a@{target}"), "")).finds(&[]);
    check(&pod(&format!("example.test/a@{}", digest("other")), "")).finds(&["image-missing"]);

    let volume =
        |source: &str| check(&(good() + &format!("  volumes: [{{image: {{{source}}}}}]\n")));
    volume("reference: 'example.test/a:v1'").finds(&[]);
    volume("reference: example.test/a, pullPolicy: Never").finds(&[]);
    volume("reference: example.test/a").finds(&["warning:pull-forced"]);
    volume("reference: 'example.test/a:v1', pullPolicy: Always")
        .finds(&["warning:pull-forced"])
        .says("set pullPolicy");
}

#[test]
fn little_text_makes_little_work() {
    let mut bomb = String::from("a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n");
    for level in 1..9 {
        bomb += &format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(10));
    }
    check(&bomb).exits(2);
    check(&format!("{}data: [{}]", good(), format!("{bomb:?}, ").repeat(20))).finds(&[]);

    let nested = |depth: usize| format!("a: {}1{}\n", "[".repeat(depth), "]".repeat(depth));
    check(&format!("{}{}b: {:?}", good(), nested(120), nested(120))).finds(&[]);
    check(&nested(100_000)).exits(2);
}
