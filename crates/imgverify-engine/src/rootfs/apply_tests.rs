//! Applies small layers by each of containerd's rules.

use std::sync::Arc;

use testkit::Layer;

use super::{Rules, Tree};
use crate::{Options, Run, fs::path, layer::Pass};

const ALL_RULES: [Rules; 3] = [Rules::Direct, Rules::Mounted, Rules::Rootless];

/// The tree, or the path at which a layer is refused.
fn apply(layers: &[Layer], rules: Rules) -> Result<Arc<Tree>, String> {
    let run = Run::new(&Options::default());
    let mut tree = None;
    for tar in layers.iter().map(Layer::tar) {
        let scan = Pass::new(&run, tar.len() as u64).scan(&mut &tar[..], None).unwrap().unwrap();
        let applied = Tree::apply(tree, scan.listing.unwrap(), rules);
        tree = Some(Arc::new(applied.map_err(|refusal| path::show(&refusal.path))?));
    }
    Ok(tree.unwrap())
}

/// Every path, with a `/` after a directory.
fn paths(layers: &[Layer], rules: Rules) -> Vec<String> {
    let mut paths = Vec::new();
    apply(layers, rules).unwrap().walk(|parent, name, node| {
        let slash = if node.as_directory().is_some() { "/" } else { "" };
        paths.push(path::show(&path::join(parent, name)) + slash);
    });
    paths.sort();
    paths
}

#[test]
fn upper_layers_delete_and_replace() {
    let base = || Layer::new().dir("a").file("a/old", "1").file("b", "1");
    let cases: [(Layer, &[&str]); 5] = [
        (Layer::new().dir("a").file("a/new", "2"), &["/a/", "/a/new", "/a/old", "/b"]),
        (Layer::new().whiteout("a"), &["/b"]),
        (Layer::new().dir("a").opaque("a").file("a/new", "2"), &["/a/", "/a/new", "/b"]),
        (Layer::new().file("a", "2").dir("b"), &["/a", "/b/"]),
        (Layer::new().file("c/d/e", "2"), &["/a/", "/a/old", "/b", "/c/", "/c/d/", "/c/d/e"]),
    ];
    for (upper, expected) in cases {
        let layers = [base(), upper];
        for rules in ALL_RULES {
            assert_eq!(paths(&layers, rules), expected, "{rules:?}");
        }
    }
}

#[test]
fn only_a_mounted_layer_is_written_through_a_lower_link() {
    let layers = [Layer::new().dir("usr").symlink("bin", "usr"), Layer::new().file("bin/app", "")];
    assert_eq!(paths(&layers, Rules::Mounted), ["/bin", "/usr/", "/usr/app"]);
    assert_eq!(paths(&layers, Rules::Direct), ["/bin/", "/bin/app", "/usr/"]);
}

#[test]
fn no_link_leads_out_of_the_root() {
    let layer = Layer::new().symlink("up", "../../..").file("up/escaped", "").file("../also", "");
    assert_eq!(paths(&[layer], Rules::Mounted), ["/also", "/escaped", "/up"]);
}

#[test]
fn a_rootless_daemon_skips_devices() {
    let layers = [Layer::new().device("null", 1, 3).fifo("pipe")];
    assert_eq!(paths(&layers, Rules::Mounted), ["/null", "/pipe"]);
    assert_eq!(paths(&layers, Rules::Rootless), ["/pipe"]);
}

#[test]
fn a_hard_link_needs_its_target_in_reach() {
    let layers = [Layer::new().file("one", "1"), Layer::new().hard_link("two", "one")];
    assert_eq!(paths(&layers, Rules::Mounted), ["/one", "/two"]);
    assert_eq!(apply(&layers, Rules::Direct).err().as_deref(), Some("/two"));
    assert_eq!(apply(&layers[1..], Rules::Mounted).err().as_deref(), Some("/two"));
}
