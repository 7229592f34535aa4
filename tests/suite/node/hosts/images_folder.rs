//! The archives that k3s imports, as a source and as a subject of a scan.

use testkit::{Archive, Ran};

use crate::{
    node::faults::Fixture,
    repair::boot::{K3S, k3s},
};

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_images_folder_supplies_discarded_layers_to_a_scan() {
    let fixture = Fixture::imported(k3s(), &["--discard-unpacked-layers"]);
    let node = &fixture.node;
    node.collect_garbage();
    node.verify(&[]).finds(&["warning:layer-discarded"]);
    node.sh(&format!(
        "mkdir {K3S}/images; cd {K3S}/images; zstd -q {:?} -o all.tar.zst
        echo notes >README; echo example.test/app:1 >pull.txt; echo {{}} >.cache.json",
        fixture.archive
    ))
    .success();
    node.verify(&[]).finds(&[]);

    fixture.damage(&fixture.snapshots(), "flip $MIDDLE/opt/big 9");
    let watch = "timeout 50 imgverify watch --no-cache --every 1s 2>/dev/null | head -n 1";
    assert_eq!(node.sh(watch).summary(), ["file-modified /opt/big"]);
    let found = node.sh("imgverify node --format json").finds(&["file-modified /opt/big"]);
    assert_eq!(found.finding("file-modified")["fix"], "imgverify repair");
    node.sh("imgverify repair --apply").success();
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn a_damaged_archive_is_found_although_no_layer_is_needed_from_it() {
    let fixture = Fixture::new(k3s());
    let (node, snapshots) = (&fixture.node, fixture.snapshots());
    let oci = Archive::oci(&[&fixture.app]).save(node.folder(), "oci.tar");
    let docker = &fixture.archive;
    let fill = format!(
        "mkdir -p {K3S}/images; cd {K3S}/images; cp {oci:?} oci.tar; cp {docker:?} docker.tar
        gzip -1 <oci.tar >packed.tar.gz"
    );
    let cached = |more: &[&str]| node.verify(&[&["--cache", "/run/cache"], more].concat());
    let opens_archives = |more: &str| {
        let trace = "strace -f -o /run/opened -e trace=open,openat,openat2";
        let scan = format!("{trace} imgverify node --cache /run/cache {more} || true");
        Ran::of(&mut node.command(&format!("{scan}; grep -q 'images/.*tar' /run/opened"))).status
            == 0
    };
    for (damage, file, code) in [
        ("flip oci.tar 1000000", "oci.tar", "archive-corrupt"),
        ("flip docker.tar 1000000", "docker.tar", "archive-corrupt"),
        ("flip packed.tar.gz 500000", "packed.tar.gz", "archive-corrupt"),
        ("truncate -s 9999 packed.tar.gz", "packed.tar.gz", "archive-truncated"),
        (": >oci.tar", "oci.tar", "archive-not-image"),
    ] {
        fixture.damage(&snapshots, &format!("{fill}; {damage}"));
        let finding = cached(&[]).finds(&[code]).finding(code);
        assert_eq!(finding["location"], format!("{K3S}/images/{file}"));
        cached(&["--new"]).finds(&[code]);
    }
    assert!(opens_archives("") && !opens_archives("--new") && !opens_archives("--quick"));
    node.sh(&fill).success();
    cached(&["--new"]).finds(&[]);
    assert!(!opens_archives("--new"));
}
