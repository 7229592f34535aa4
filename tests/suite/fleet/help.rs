//! The two forms of the help.

use std::os::unix::process::CommandExt;

use testkit::Ran;

use crate::imgverify;

#[test]
fn the_short_help_fits_one_screen_and_has_an_example() {
    let mut helps = vec![
        Ran::of(imgverify().arg("-h")),
        Ran::of(imgverify().arg0("kubectl-imgverify").arg("-h")),
    ];
    for command in ["airgap", "registry", "node", "repair", "export", "watch", "summary"] {
        helps.push(Ran::of(imgverify().args([command, "-h"])));
    }
    helps.retain(|help| {
        let lines: Vec<_> = help.stdout.lines().collect();
        lines.len() > 23
            || lines.iter().any(|line| line.len() > 80)
            || !lines.contains(&"Examples:")
    });
    assert!(helps.is_empty(), "{}", String::from_iter(helps.into_iter().map(|help| help.stdout)));
}

#[test]
fn the_long_help_and_the_man_page_have_the_rest_but_for_the_charts_options() {
    let folder = tempfile::tempdir().unwrap();
    Ran::of(imgverify().args(["generate", "man"]).arg(folder.path())).success();
    let page = std::fs::read_to_string(folder.path().join("imgverify-watch.1")).unwrap();
    let help = Ran::of(imgverify().args(["watch", "--help"])).says("\nWhere the node is:\n");
    for text in [page, help.stdout] {
        assert!(text.contains("The folder of a proxy snapshotter") && text.contains("textfile"));
        assert!(!text.contains("recap") && !text.contains("SYS_ADMIN"), "{text}");
    }
}
