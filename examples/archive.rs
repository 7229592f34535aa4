//! Verifies an archive: `cargo run --example archive fixtures/bundle.tar.zst`

use imgverify::{Archive, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: archive PATH")?;
    let report = Archive::open(path)?.verify(&Options::default())?;
    for image in report.images() {
        println!("{:10} {:?}", image.status, image.label());
    }
    for finding in report.findings() {
        println!("{}[{}]: {:?}", finding.severity, finding.code, finding.message);
    }
    if report.is_ok() { Ok(()) } else { Err(report.verdict().to_string().into()) }
}
