//! Writes fixtures/bundle.tar.zst: `cargo run -p testkit --bin make-fixture`
//!
//! It is laid out as a k3s bundle is, with two images for amd64 and arm64. Their programs only exit.

use testkit::{
    Archive, Image, Layer,
    archive::{named, save},
    image::zstd,
    programs::{PASSWD, tiny_for},
};

fn main() {
    let images = |architecture| {
        let base = Layer::new()
            .dir("bin")
            .program("bin/sh", tiny_for(architecture))
            .dir("etc")
            .file("etc/passwd", PASSWD);
        let entry = Layer::new().dir("usr").dir("usr/bin").program("usr/bin/entry", "#!/bin/sh\n");
        let pause = Layer::new().program("pause", tiny_for(architecture));
        [
            Image::new("helm")
                .on(architecture)
                .gzip_layer(&base)
                .gzip_layer(&entry)
                .user("1000")
                .command(&["entry"]),
            Image::new("pause")
                .on(architecture)
                .gzip_layer(&pause)
                .user("65535:65535")
                .command(&["/pause"]),
        ]
    };
    let mut archive = Archive::default();
    let target = |(amd64, arm64): (Image, Image)| {
        let children = vec![archive.add_image(&amd64), archive.add_image(&arm64)];
        named(archive.add_index(children), &amd64.name)
    };
    let targets = images("amd64").into_iter().zip(images("arm64")).map(target).collect();
    save("fixtures", "bundle.tar.zst", zstd(&archive.with_index(targets).tar()));
}
