use std::{
    fs,
    io::Cursor,
    sync::atomic::{AtomicU64, Ordering},
};

use imgverify_engine::{
    Options,
    source::{self, BlobKind, Delivery, LayerSource, Need, Received},
};
use testkit::{Image, Layer, archive::save, image::gzip};

use super::*;
use crate::Archive;

/// Bytes that do not compress.
fn noise(seed: &str, size: u32) -> Vec<u8> {
    let block = |number| Digest::of(format!("{seed}{number}").as_bytes()).hex().into_bytes();
    (0..size / 64).flat_map(block).collect()
}

fn layer(name: &str) -> Layer {
    Layer::new().file(name, noise(name, 4096 * name.len() as u32))
}

fn by_diff_id(layer: &Layer) -> Need {
    let diff_id = Digest::of(&layer.tar());
    Need { diff_id: Some(diff_id), ..Need::blob(BlobKind::Layer, Digest::of(b"elsewhere"), 1) }
}

fn exactly(kind: BlobKind, bytes: &[u8]) -> Need {
    Need::blob(kind, Digest::of(bytes), bytes.len() as u64)
}

/// Asks as a node would. Gives the reasons for each need that is not met, and the bytes read.
fn ask(archive: &Arc<dyn LayerSource>, needs: &[Need]) -> (Vec<Vec<String>>, u64) {
    let read = Arc::new(AtomicU64::new(0));
    let seen = read.clone();
    let options = Options::default().on_progress(move |at| seen.store(at.done, Ordering::Relaxed));
    let run = Run::new(&options.jobs(1));
    let receive = |position: usize, size, bytes: &mut dyn Read| {
        let need: &Need = &needs[position];
        Ok(match (Pass { metered: false, ..Pass::new(&run, size) }).scan(bytes, None)? {
            Ok(scan) if scan.digest == need.digest => Received::Accepted(()),
            Ok(scan) if need.diff_id.is_some() && scan.diff_id == need.diff_id => {
                Received::Accepted(())
            }
            Ok(_) => Received::Wrong,
            Err(error) => Received::Broken(error),
        })
    };
    let deliveries = source::fetch(std::slice::from_ref(archive), &run, needs, receive).unwrap();
    let lacking = deliveries.into_iter().filter_map(|delivery| match delivery {
        Delivery::From(..) => None,
        Delivery::Lacking(reasons) => Some(reasons),
    });
    (lacking.collect(), read.load(Ordering::Relaxed))
}

fn open(path: impl AsRef<std::path::Path>) -> Arc<dyn LayerSource> {
    Arc::new(Archive::open(path).unwrap())
}

#[test]
fn every_form_supplies_every_kind_of_blob_twice() {
    let (one, two) = (layer("one"), layer("second"));
    let image = Image::new("a").gzip_layer(&one).layer(&two);
    let needs = [
        by_diff_id(&one),
        by_diff_id(&two),
        exactly(BlobKind::Layer, &image.layers[0].1),
        exactly(BlobKind::Layer, &image.layers[1].1),
        exactly(BlobKind::Config, image.config.to_string().as_bytes()),
    ];
    let (oci, docker) = (testkit::Archive::oci(&[&image]), testkit::Archive::docker(&[&image]));
    let mut renamed = oci.clone();
    renamed.0[0].0 = "anywhere".into();
    let folder = tempfile::tempdir().unwrap();
    for form in [oci.clone().reversed(), oci.without("index.json"), docker, renamed] {
        let tar = form.tar();
        let pipe: Arc<dyn LayerSource> = Arc::new(Archive::from_reader(Cursor::new(gzip(&tar))));
        let plain = open(save(&folder, "a.tar", &tar));
        for source in [plain, open(save(&folder, "a.tgz", gzip(&tar))), pipe] {
            assert_eq!(ask(&source, &needs[..1]).0.len(), 0);
            assert_eq!(ask(&source, &needs).0.len(), 0);
            assert_eq!(ask(&source, &[by_diff_id(&layer("absent"))]).0, [[""; 0]]);
            let diff_ids =
                source.diff_ids(&source::empty_request(&Run::new(&Options::default()))).unwrap();
            assert!(diff_ids.contains(&Digest::of(&one.tar())));
        }
    }
}

#[test]
fn reading_stops_at_the_last_wanted_blob_and_an_absent_one_costs_one_pass() {
    let large = Layer::new().file("large", noise("large", 4 << 20));
    let image = Image::new("a").gzip_layer(&layer("one")).layer(&large);
    let folder = tempfile::tempdir().unwrap();
    let packed = gzip(&testkit::Archive::oci(&[&image]).tar());
    let (source, size) = (open(save(&folder, "a.tgz", &packed)), packed.len() as u64);
    let (lacking, read) = ask(&source, &[exactly(BlobKind::Layer, &image.layers[0].1)]);
    assert!(lacking.is_empty() && read < size / 4, "{read} of {size}");
    assert_eq!(ask(&source, &[by_diff_id(&layer("absent"))]).1, size);
    assert_eq!(ask(&source, &[by_diff_id(&layer("absent"))]).1, 0);
}

#[test]
fn broken_files_in_a_folder_do_not_hide_a_good_one() {
    let (wanted, folder) = (layer("one"), tempfile::tempdir().unwrap());
    let image = Image::new("a").layer(&wanted);
    let good = testkit::Archive::oci(&[&image]);
    good.clone().edit(&image.blob_digest(0)[7..], |bytes| bytes[600] ^= 1).save(&folder, "a.tar");
    save(&folder, "b.tar", &good.tar()[..3000]);
    save(&folder, "c.tar.zst", b"\x28\xb5\x2f\xfd\x00\xa8\x01\0\0");
    save(&folder, "d.tar", "<html>");
    save(&folder, "list.txt", "redis:7");
    std::os::unix::fs::symlink("absent", folder.path().join("e.tar")).unwrap();
    let last = good.save(&folder, "z.tar");
    assert_eq!(ask(&open(&folder), &[by_diff_id(&wanted)]).0.len(), 0);

    fs::remove_file(last).unwrap();
    let reasons = ask(&open(&folder), &[by_diff_id(&wanted)]).0.concat().join("\n");
    assert!(reasons.contains("a.tar is damaged") && reasons.contains("b.tar is cut"), "{reasons}");
}

#[test]
fn a_replaced_file_is_read_again() {
    let (old, new, folder) = (layer("old"), layer("newer"), tempfile::tempdir().unwrap());
    let write =
        |layer| testkit::Archive::oci(&[&Image::new("a").layer(layer)]).save(&folder, "a.tar");
    let source = open(write(&old));
    assert_eq!(ask(&source, &[by_diff_id(&new)]).0.len(), 1);
    write(&new);
    assert_eq!(ask(&source, &[by_diff_id(&new)]).0.len(), 0);
}
