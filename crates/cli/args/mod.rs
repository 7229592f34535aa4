//! The command line. Help, man pages and completions all come from here.

#[cfg(feature = "registry")]
mod access;
mod airgap;
mod common;
mod export;
mod help;
mod node;
mod plugin;
#[cfg(feature = "registry")]
mod registry;
mod repair;
mod summary;
mod watch;

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use imgverify::Code;

use self::help::Layout;
#[cfg(feature = "registry")]
pub use self::registry::Registry;
pub use self::{
    airgap::Airgap,
    common::{Common, Format},
    export::Export,
    node::{Node, Place},
    plugin::Plugin,
    repair::Repair,
    summary::Summary,
    watch::{Watch, task_name},
};

const OVERVIEW: &str = "\
Examples:
  imgverify node                                      on a node
  imgverify airgap k3s-airgap-images-amd64.tar.zst    before an import
  imgverify registry --expect images.txt              before a pull
  imgverify repair --apply                            mend what node found
  imgverify explain rootfs-locked

Exit status:
  0  everything was checked, and there is no error
  1  there is at least one error
  2  it could not run
  3  there is no error, but something could not be checked";

/// Verifies and repairs container images for containerd
#[derive(Parser)]
#[command(name = "imgverify", version, after_help = OVERVIEW, with_layout())]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Verify image archives before they are imported
    #[command(after_help = airgap::EXAMPLES)]
    Airgap(Airgap),
    /// Verify images in a registry or a mirror before they are pulled
    #[cfg(feature = "registry")]
    #[command(after_help = registry::EXAMPLES)]
    Registry(Registry),
    /// Verify the images, snapshots and containers of a node
    #[command(after_help = node::EXAMPLES)]
    Node(Node),
    /// Mend a node's damaged snapshots, blobs and databases
    #[command(after_help = repair::EXAMPLES)]
    Repair(Repair),
    /// Write a node's images as an archive, also from a damaged store
    #[command(after_help = export::EXAMPLES)]
    Export(Export),
    /// Verify a node again and again, and serve metrics
    #[command(after_help = watch::EXAMPLES)]
    Watch(Watch),
    /// Turn the JSON reports of many nodes into one table
    #[command(after_help = summary::EXAMPLES)]
    Summary(Summary),
    /// Give the causes and cures of a finding code, or list the codes
    Explain {
        /// Such as file-modified
        code: Option<Code>,
    },
    /// Print a completion script
    Completions {
        /// The shell to print it for
        shell: clap_complete::Shell,
    },
    /// Write the man pages, or the generated pages of docs/
    #[command(hide = true)]
    Generate { what: Generated, folder: PathBuf },
    /// Wait for a signal, as the temporary pod of the kubectl plugin does
    #[command(hide = true)]
    Idle,
}

impl Command {
    /// The file that `--output` names, if the command also reads it.
    pub fn overwritten_input(&self) -> Option<&PathBuf> {
        let (common, inputs): (_, Vec<_>) = match self {
            Self::Airgap(Airgap { common, paths, checksums, manifests, .. }) => {
                (common, paths.iter().chain(checksums).chain(manifests).collect())
            }
            #[cfg(feature = "registry")]
            Self::Registry(Registry { common, manifests, access, .. }) => {
                (common, manifests.iter().chain(access.files()).collect())
            }
            Self::Node(node)
            | Self::Repair(Repair { node, .. })
            | Self::Watch(Watch { node, .. }) => (&node.common, node.inputs()),
            _ => return None,
        };
        let output = common.output.as_ref()?.canonicalize().ok().filter(|path| path.is_file())?;
        let same = |input: &&PathBuf| input.canonicalize().is_ok_and(|input| input == output);
        inputs.into_iter().chain(&common.expect).find(same)
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Generated {
    Man,
    Docs,
}
