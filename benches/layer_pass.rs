//! The one pass over a layer, for each compression, with large files and with small ones.

use criterion::{Criterion, Throughput};
use imgverify_engine::{Options, Run, layer::Pass};
use testkit::{Layer, image};

fn main() {
    // Machine code compresses as real layers do, and this program is some.
    let code = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    let code = &code[..code.len().min(4 << 20)];
    let run = Run::new(&Options::default());
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    for (shape, size) in [("large files", 1 << 20), ("small files", 700)] {
        let add = |layer: Layer, (index, body)| {
            layer.file(format!("usr/lib/{}/{index}", index / 50), body)
        };
        let tar = code.chunks(size).enumerate().fold(Layer::new(), add).tar();
        let mut group = criterion.benchmark_group(shape);
        group.throughput(Throughput::Bytes(tar.len() as u64));
        for (name, blob) in
            [("gzip", image::gzip(&tar)), ("zstd", image::zstd(&tar)), ("plain", tar.clone())]
        {
            let pass = Pass::new(&run, blob.len() as u64);
            group.bench_function(name, |bencher| {
                bencher.iter(|| pass.scan(&mut &blob[..], None).unwrap().unwrap().listing.unwrap())
            });
        }
    }
    criterion.final_summary();
}
