//! Files that have names which their layer does not give them.

use testkit::Setup;

use super::live::repair_paused_at;
use crate::{node::faults::Fixture, root_tests};

fn stat(fixture: &Fixture, format: &str, path: &str) -> String {
    fixture.node.sh(&format!("stat --printf '{format}' {path}")).success().stdout
}

fn a_linked_file_is_replaced_and_its_other_names_stay_as_they_are(snapshotter: &'static str) {
    let fixture = Fixture::new(Setup::new(snapshotter));
    let snapshots = fixture.snapshots();
    // `one` has the two links that its layer gives it, and one of them is the host's.
    fixture.damage(
        &snapshots,
        "cd $MIDDLE/opt; ln setuid $HOME/program; chown 124 setuid; chmod 755 setuid
        cp -p --remove-destination one two; ln one $HOME/twin; chmod 600 one",
    );
    fixture.node.repair(&["--apply"]).finds(&[]);
    assert_eq!(stat(&fixture, "%a %u,", "$HOME/program $HOME/twin"), "755 124,600 0,");
    assert_eq!(
        stat(&fixture, "%h,", &format!("{:?}/opt/{{setuid,one,two}}", snapshots[1])),
        "1,2,2,"
    );
}

root_tests!(a_linked_file_is_replaced_and_its_other_names_stay_as_they_are {
    overlayfs: "overlayfs";
    native: "native";
});

#[test]
#[ignore = "needs root: run scripts/test"]
fn files_that_were_deduplicated_are_taken_apart() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let other = fixture.node.snapshot_with("other");
    // The same bytes, with another mode and in another image.
    fixture.damage(&fixture.snapshots(), &format!("ln -f {other:?}/bin/true $MIDDLE/opt/setuid"));
    fixture.node.verify(&[]).finds(&["file-metadata /opt/setuid"]);
    fixture.node.repair(&["--apply"]).finds(&[]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_layers_own_links_need_no_replacing() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    fixture.damage(&fixture.snapshots(), "chmod 600 $MIDDLE/opt/one");
    let done = fixture.node.repair(&["--apply"]).finds(&[]).json();
    let steps = done["repair"]["steps"].as_array().unwrap();
    assert_eq!(steps.iter().map(|step| &step["action"]).collect::<Vec<_>>(), ["set-metadata"; 2]);
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_link_that_is_made_after_the_plan_is_respected() {
    let mut fixture = Fixture::new(Setup::new("overlayfs"));
    let snapshots = fixture.snapshots();
    fixture.damage(&snapshots, "chmod 755 $MIDDLE/opt/setuid");
    let link =
        |fixture: &mut Fixture| fixture.damage(&snapshots, "ln $MIDDLE/opt/setuid $HOME/program");
    repair_paused_at(&mut fixture, "mkdirat", link).finds(&["file-metadata /opt/setuid"]);
    fixture.node.repair(&["--apply"]).finds(&[]);
    assert_eq!(stat(&fixture, "%a", "$HOME/program"), "755");
}
