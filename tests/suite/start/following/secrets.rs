//! Secrets that a mistake puts in the place of a command.

use serde_json::{Value, json};
use testkit::{
    Archive, Image, Layer, Ran, Setup,
    archive::save,
    programs::{tiny, tiny_base},
};

use super::{NOT_FOUND, codes_of, pod};
use crate::{airgap, imgverify};

const FORMATS: [&str; 5] = ["text", "json", "prometheus", "junit", "sarif"];
const NAMES: [&str; 6] = ["SECRET_KEY_BASE", "DATABASE_URL", "DSN", "APP", "x", "DB_PASSWORD"];

/// Scripts in which the secret `§` becomes a command. `NAME` holds it too.
const SCRIPTS: [&str; 27] = [
    "true --password ab&§",
    "true --password ab& §",
    "true --password ab&&§",
    "true --password ab;§",
    "true --password ab|§",
    "set -e; A=ab`§`",
    "set -e; A=ab$(§)",
    "PASSWORD=ab §",
    "exec env PASSWORD=ab §",
    "A=§; $A",
    "export A=§; exec tini -- $A",
    "f() { $3; }; f --user --password §",
    "exec $NAME",
    "exec \"/srv/$NAME\"",
    "exec \"${NAME#?}\"",
    "exec \"${NAME:1}\"",
    "exec \"${NAME/ /}\"",
    "exec \"${NAME,,}\"",
    "A=NAME; exec \"${!A}\"",
    "export A=\"$NAME\"; exec dash -c 'exec \"$A\"'",
    "eval \"true; $NAME\"",
    "exec \"$(echo \"$NAME\")\"",
    "exec \"$(printf \"$NAME\")\"",
    "exec \"$(basename \"/a/$NAME\")\"",
    "for a in $NAME; do exec gosu app \"$a\"; done",
    "exec python3 \"$NAME\"",
    "exec dash -c '. \"/$NAME\"'",
];

/// Commands in which it does.
const COMMANDS: [&[&str]; 10] = [
    &["/entry", "postgres://u:§@db/x"],
    &["/entry", "password=§"],
    &["/entry", "absent --password §"],
    &["/second", "--password", "§"],
    &["tini", "--", "https://u:§@h"],
    &["tini", "TOKEN=§", "true"],
    &["env", "A=§", "dash", "-c", "$A"],
    &["postgres://u:§@db/x"],
    &["-p§"],
    &["/absent --password §"],
];

fn base() -> Layer {
    let programs = ["bash", "dash", "tini", "gosu", "env", "python3", "basename"];
    programs
        .iter()
        .fold(tiny_base(), |layer, name| layer.program(&format!("bin/{name}"), tiny()))
        .program("entry", "#!/bin/dash\nexec \"$@\"\n")
        .program("second", "#!/bin/dash\nshift\nexec \"$@\"\n")
}

/// A command that fails, with a secret in it or in its one variable.
struct Planted {
    secret: String,
    command: Vec<String>,
    variable: &'static str,
    /// The text of `/script`.
    script: String,
}

/// Each script as an argument and as a file, and each command.
fn plant(seed: u64) -> Vec<Planted> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut cases = Vec::new();
    let mut add = |command: &[&str], script: &str| {
        // One in lower case looks like the name of a program.
        let style = random.usize(..3);
        let mut letter = || match style {
            0 => random.lowercase(),
            1 => random.digit(16),
            _ => random.alphanumeric(),
        };
        let secret: String = "q".chars().chain((0..12).map(|_| letter())).collect();
        let variable = NAMES[random.usize(..NAMES.len())];
        let fill = |text: &str| text.replace("NAME", variable).replace('§', &secret);
        let (command, script) = (command.iter().map(|word| fill(word)).collect(), fill(script));
        cases.push(Planted { secret, command, variable, script });
    };
    for script in SCRIPTS {
        add(&["bash", "-c", script], "");
        add(&["/script"], &format!("#!/bin/bash\n{script}\n"));
    }
    for command in COMMANDS {
        add(command, "");
    }
    add(&["dash", "-c", "set -e; . /script"], "§\n");
    cases
}

impl Planted {
    fn image(&self, number: usize) -> Image {
        let own = Layer::new().program("script", &self.script);
        Image::new(&format!("case-{number}")).layer(&base()).layer(&own).command(&["true"])
    }

    fn words(&self) -> Vec<&str> {
        self.command.iter().map(String::as_str).collect()
    }

    fn entry(&self) -> String {
        format!("{}={}", self.variable, self.secret)
    }
}

#[track_caller]
fn holds_no_secret(cases: &[Planted], run: impl Fn(&[&str]) -> Ran) {
    for format in FORMATS {
        let ran = run(&["--verbose", "--format", format]).exits(1);
        let all = [ran.stdout, ran.stderr].concat().to_lowercase();
        for case in cases {
            let is_shown = all.contains(&case.secret[2..].to_lowercase());
            assert!(!is_shown, "{format}: {:?} {:?}", case.command, case.script);
        }
    }
}

#[test]
fn no_planted_secret_of_an_image_is_shown() {
    for seed in 0..3 {
        let (cases, folder) = (plant(seed), tempfile::tempdir().unwrap());
        let mut images = Vec::new();
        for (number, case) in cases.iter().enumerate() {
            images.push(case.image(number).command(&case.words()).env(&[&case.entry()]));
        }
        let archive = Archive::docker(&Vec::from_iter(&images)).save(&folder, "a.tar");
        let findings = airgap(&archive, &[]).findings();
        for (image, case) in images.iter().zip(&cases) {
            let is_own = |finding: &&Value| {
                finding["images"].as_array().unwrap().contains(&image.id().into())
            };
            let code = findings.iter().find(is_own).map(|finding| &finding["code"]);
            assert_eq!(code, Some(&NOT_FOUND.into()), "{:?} {:?}", case.command, case.script);
        }
        holds_no_secret(&cases, |options| {
            Ran::of(imgverify().arg("airgap").args(options).arg(&archive))
        });
    }
}

#[test]
fn no_planted_secret_of_a_manifest_is_shown() {
    let (mut cases, folder) = (plant(3), tempfile::tempdir().unwrap());
    for (number, command) in
        [&["dash", "-c", "true; $(A)"][..], &["/entry", "$(A)"]].into_iter().enumerate()
    {
        let command = command.iter().map(|word| word.to_string()).collect();
        let secret = format!("opensesame{}", "x".repeat(number));
        cases.push(Planted { secret, command, variable: "A", script: String::new() });
    }
    let images: Vec<_> =
        cases.iter().enumerate().map(|(number, case)| case.image(number)).collect();
    let mut pods = Vec::new();
    for (number, (image, case)) in images.iter().zip(&cases).enumerate() {
        let env = json!([{"name": case.variable, "value": case.secret}]);
        // kubelet would take the shell's own `$(SECRET)` for a variable.
        let command: Vec<_> = case.command.iter().map(|word| word.replace("$(q", "$$(q")).collect();
        let probe = json!({"exec": {"command": command}});
        pods.push(pod(&format!("own-{number}"), image, json!({"command": command, "env": env})));
        pods.push(pod(
            &format!("probe-{number}"),
            image,
            json!({"readinessProbe": probe, "env": env}),
        ));
    }
    let archive = Archive::docker(&Vec::from_iter(&images)).save(&folder, "a.tar");
    let list = json!({"apiVersion": "v1", "kind": "List", "items": pods});
    let list = save(&folder, "pods.json", list.to_string());
    let findings = airgap(&archive, &["--manifests", list.to_str().unwrap()]).findings();
    for (number, case) in cases.iter().enumerate() {
        for name in [format!("own-{number}"), format!("probe-{number}")] {
            assert_eq!(codes_of(&findings, "pod", &name), NOT_FOUND, "{name} {:?}", case.command);
        }
    }
    holds_no_secret(&cases, |options| {
        Ran::of(imgverify().arg("airgap").args(options).arg("--manifests").arg(&list).arg(&archive))
    });
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn no_planted_secret_of_a_record_is_shown() {
    let mut cases = plant(4);
    cases.retain(|case| case.script.is_empty());
    // kubelet has expanded `$(A)` in this one.
    let command = ["/entry", "opensesame"].map(String::from).into();
    cases.push(Planted {
        secret: "opensesame".into(),
        command,
        variable: "A",
        script: String::new(),
    });
    let (node, image) = (Setup::new("overlayfs").start(), cases[0].image(0));
    let url = format!("postgres://u:{}@db/x", cases[0].secret);
    let recorded = cases[0].image(1).command(&[&url]);
    node.import(&Archive::docker(&[&image, &recorded]), &[]);
    for (number, case) in cases.iter().enumerate() {
        let (options, id) = (["--env", &case.entry(), "--"], format!("case-{number}"));
        node.container(&["containers", "create"], &options, &image, &id, &case.words()).success();
    }
    let message = format!("exec: {url:?}: stat {url}: no such file; hook said {}", cases[1].secret);
    let status = json!({"CreatedAt": 5, "Reason": "StartError", "Message": message});
    let variable = format!("--env=URL=https://u:{}@h", cases[1].secret);
    node.pod_container("recorded", 0, &recorded, &[&variable], status);

    let findings = node.verify(&[]).says("no such file; hook said [redacted]").findings();
    for (number, case) in cases.iter().enumerate() {
        assert_eq!(
            codes_of(&findings, "id", &format!("case-{number}")),
            NOT_FOUND,
            "{:?}",
            case.command
        );
    }
    let socket = node.socket.to_str().unwrap();
    holds_no_secret(&cases, |options| {
        node.imgverify(&[&["node", "--address", socket], options].concat())
    });
}

#[test]
fn a_plain_program_is_named_and_any_other_word_is_placed() {
    let folder = tempfile::tempdir().unwrap();
    let own = Layer::new().program("run", "#!/bin/dash\n\nexec neo4j\n").file("Tool", "");
    for (command, message) in [
        (&["Xvfb", ":1"][..], "the command \"Xvfb\" is not in PATH"),
        (&["/run"], "the command \"neo4j\" is not in PATH"),
        (&["/entry", "my-server", "-v"], "the command \"my-server\" is not in PATH"),
        (&["tini", "-g", "gosu", "app", "/srv/x"], "the command \"/srv/x\" does not exist"),
        (&["dash", "-c", "cd /etc; exec server $URL"], "the command \"server\" is not in PATH"),
        (&["dash", "-c", "cd /etc&&A=1 node x.js"], "the command \"node\" is not in PATH"),
        (&["python3", "Main.py"], "the script Main.py does not exist"),
        (&["dash", "-c", "exec $TOOL"], "the command \"/Tool\" lacks its x bit"),
        (&["dash", "-c", "exec $URL"], "the command from $URL does not exist"),
        (&["dash", "-c", "true -p a&b"], "the command in argument 3 is not in PATH"),
        (&["/entry", "a://u:p@h"], "the command in argument 2 does not exist"),
    ] {
        let image = Image::new("a").layer(&base()).layer(&own).command(command);
        let image = image.env(&["URL=a://u:q@h", "TOOL=/Tool"]);
        let report = airgap(Archive::docker(&[&image]).save(&folder, "a.tar"), &[]).exits(1);
        assert_eq!(report.findings()[0]["message"], message);
    }
}
