//! Verifies a node whose discarded layers lie in a folder, each in a file named `sha256:HEX`:
//! `cargo run --example source CONTAINERD_ROOT FOLDER`

use std::{fs::File, path::PathBuf};

use imgverify::{LayerSource, Node, Options, Reply, Request};

#[derive(Debug)]
struct Blobs(PathBuf);

impl LayerSource for Blobs {
    fn describe(&self) -> String {
        self.0.display().to_string()
    }

    fn fetch(&self, request: &Request<'_>) -> imgverify::Result<()> {
        for wanted in request.wanted() {
            request.proceed()?;
            let opened = File::open(self.0.join(wanted.digest().to_string()))
                .and_then(|file| Ok((file.metadata()?.len(), file)));
            let (size, mut file) = match opened {
                Ok(opened) => opened,
                Err(error) => {
                    wanted.give_up(format!("{}: {error}", self.describe()));
                    continue;
                }
            };
            request.plan(size);
            // imgverify hashes what is offered, so a source need not.
            match wanted.offer(size, &mut file)? {
                Reply::Accepted => {}
                Reply::Broken(error) => wanted.give_up(format!("{}: {error}", self.describe())),
                _ => wanted.give_up(format!("{} has a damaged copy", self.describe())),
            }
            request.advance(size);
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let (Some(root), Some(folder)) = (arguments.next(), arguments.next()) else {
        return Err("give containerd's root, and the folder of blobs".into());
    };
    let node = Node::open_root(root)?.against(Blobs(folder.into()));
    let options = Options::default().on_progress(|progress| eprint!("\r{} bytes ", progress.done));
    let report = node.verify(&options)?;
    for finding in report.findings() {
        println!("{}[{}]: {:?}", finding.severity, finding.code, finding.message);
    }
    println!("{}: {} images", report.verdict(), report.totals().images);
    Ok(())
}
