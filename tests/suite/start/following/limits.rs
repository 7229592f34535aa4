//! Scripts that would take a parser or an evaluator without bounds for ever.

use imgverify::End;
use imgverify_start::fuzz;

fn nested(open: &str, close: &str, depth: usize) -> String {
    format!("{}absent{}", open.repeat(depth), close.repeat(depth))
}

#[test]
fn a_script_past_a_limit_raises_nothing() {
    assert_eq!(fuzz::script(nested("{ ", "; }", 20).as_bytes()), [End::Failure; 2]);
    let doubling: String = (1..40).map(|n| format!("f{n}() {{ f{0}; f{0}; }}\n", n - 1)).collect();
    for script in [
        "f() { f; }; f".into(),
        ". /script".into(),
        "exec bash /script".into(),
        "a='eval $a'; eval $a".into(),
        format!("f0() {{ :; }}\n{doubling}f39"),
        format!("#{}\nabsent", "x".repeat(300 << 10)),
        nested("{ ", "; }", 5000),
        nested("(", ")", 5000),
        nested("case a in a) ", "\nesac", 40),
        nested("$(", ")", 50_000),
        format!("[[ {}a ]]", "! ".repeat(50_000)),
        format!("{}=1", nested("a[", "]", 30)),
    ] {
        assert_eq!(fuzz::script(script.as_bytes()), [End::Limit; 2], "{:.60}", script);
    }
    for script in [
        nested("$(", ")", 3000),
        nested("\"${a:-", "}\"", 40),
        format!("a=a; {}$a", "a=$a$a; ".repeat(60)),
        "while :; do set -- \"$@\" \"$@\"; done".into(),
        format!("a=$(({})); $a", nested("(", ")", 40)),
        "cat <<'' ".into(),
        "a=$(cat <<E)\nE".into(),
        "99999999999>a ~99999999999999999999999".into(),
    ] {
        let ends = fuzz::script(script.as_bytes());
        assert!(
            ends.len() == 2 && ends.iter().all(|end| *end != End::Program),
            "{script:.60}: {ends:?}"
        );
    }
}

#[test]
fn random_shell_syntax_is_survived() {
    let pieces = [
        "$(",
        ")",
        "${",
        "}",
        "$((",
        "))",
        "(",
        "{ ",
        "\"",
        "'",
        "`",
        "\\",
        "\n",
        " ",
        ";",
        ";;",
        "&",
        "|",
        "<<E",
        "<<-E",
        "\nE\n",
        "<",
        ">",
        "<(",
        "a",
        "a=",
        "a[",
        "]",
        "[[ ",
        " ]]",
        "$a",
        "$@",
        ":-",
        "#",
        "%",
        "/",
        "*",
        "é",
        "if ",
        "then ",
        "fi",
        "case a in ",
        "esac",
        "for a in ",
        "do ",
        "done",
        "while ",
        "f() ",
        "f",
        "eval ",
        "set -- ",
        "1",
        "!",
        "$[",
        "printf ",
        "[ ",
    ];
    let mut random = fastrand::Rng::with_seed(14);
    let count = std::env::var("SCRIPTS_COUNT").map_or(1000, |count| count.parse().unwrap());
    let mut followed = 0;
    for _ in 0..count {
        let script: String =
            (0..random.usize(1..14)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let ends = fuzz::script(script.as_bytes());
        assert_eq!(ends.len(), 2, "{script:?}");
        followed += usize::from(ends[0] != End::Unparsed);
    }
    assert!(followed * 20 > count, "only {followed} could be parsed");
}
