//! Which folder is the cache, and what a run does when it cannot write there.

use testkit::{Archive, Image, Node, Ran, Setup, programs::tiny_base};

use super::{CACHE, NEW, assert_counts};
use crate::node::faults::Fixture;

const AS_USER: &str = "setpriv --reuid 61000 --regid 61000 --clear-groups";

/// Runs `PREFIX imgverify airgap OPTIONS` with no `IMGVERIFY_CACHE` but that of `prefix`.
fn airgap(node: &Node, prefix: &str, options: &str) -> Ran {
    let image = Image::new("app").gzip_layer(&tiny_base()).command(&["/bin/true"]);
    let archive = Archive::oci(&[&image]).save(node.folder(), "app.tar");
    node.sh(&format!(
        "unset IMGVERIFY_CACHE; {prefix} imgverify airgap --format json {archive:?} {options}"
    ))
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_flag_comes_before_the_variable_and_that_before_the_default() {
    let node = Setup { rootless: true, ..Setup::new("overlayfs") }.prepare();
    let in_namespace = format!("{AS_USER} unshare --map-root-user");
    let with_xdg = format!("XDG_CACHE_HOME=$HOME/xdg {AS_USER}");
    let with_relative_xdg = format!("XDG_CACHE_HOME=xdg {AS_USER}");
    for (prefix, options, expected) in [
        ("", "", "/var/cache/imgverify"),
        (AS_USER, "", "~/.cache/imgverify"),
        (&in_namespace, "", "~/.cache/imgverify"),
        (&with_xdg, "", "~/xdg/imgverify"),
        (&with_relative_xdg, "", "~/.cache/imgverify"),
        ("IMGVERIFY_CACHE=$HOME/a", "", "~/a"),
        ("IMGVERIFY_CACHE=$HOME/a", "--cache $HOME/b", "~/b"),
        ("IMGVERIFY_CACHE=", "--no-cache --cache $HOME/b", "~/b"),
        ("IMGVERIFY_CACHE=$HOME/a", "--no-cache", ""),
        ("IMGVERIFY_CACHE=", "", ""),
        ("", "--cache $HOME/b --no-cache", ""),
    ] {
        airgap(&node, prefix, options).finds(&[]);
        let find = "find /var/cache $HOME -name '*.layer' | sed \"s|^$HOME|~|; s|/v1/.*||\"";
        let found = node.sh(find).success().stdout;
        assert_eq!(found.trim(), expected, "{prefix} {options}");
        node.sh("find /var/cache $HOME -mindepth 1 -delete").success();
    }
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_cache_that_cannot_be_used_costs_a_note() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let node = &fixture.node;
    let unset = format!("unset IMGVERIFY_CACHE; imgverify node --address {:?}", node.socket);
    let bare = |options: &str| node.sh(&format!("{unset} --format json {options}"));
    bare("").finds(&[]);
    assert_counts(&bare("--new").finds(&[]), 0, 4);

    for (script, cause) in [
        ("chmod 777 /var/cache/imgverify/v1", "other users can write"),
        ("chown 61000 /var/cache/imgverify/v1", "belongs to uid 61000"),
        ("rm -r /var/cache/imgverify; touch /var/cache/imgverify", "Not a directory"),
        ("rm /var/cache/imgverify; mount -o remount,ro /var/cache", "Read-only"),
    ] {
        node.sh(script).success();
        airgap(node, "", "").finds(&["note:unverified"]).says(cause);
        for options in ["", "--new"] {
            assert_eq!(
                bare(options).finds(&["note:unverified"]).says(cause).json()["mode"],
                "full"
            );
        }
    }
    // This user's home is root's.
    airgap(node, AS_USER, "").finds(&["note:unverified"]).says("Permission denied");
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn with_a_read_only_cache_a_look_does_not_clear_what_a_full_scan_found() {
    let fixture = Fixture::new(Setup::new("overlayfs"));
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    node.verify(&CACHE).finds(&[]);
    fixture.damage(&snapshots, "flip $MIDDLE/opt/big 9");
    for place in [CACHE[1].into(), format!("{}/v1/intact", CACHE[1])] {
        node.sh(&format!("mount --bind -o ro {place} {place}")).success();
        for options in [&CACHE[..], &NEW] {
            node.verify(options).finds(&["file-modified /opt/big", "note:unverified"]);
        }
        node.sh(&format!("umount {place}")).success();
    }
}
