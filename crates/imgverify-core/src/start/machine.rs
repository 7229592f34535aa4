//! What a kernel can execute: its own CPU's programs, and what binfmt_misc hands on.

use bstr::ByteSlice;
use object::elf;

use crate::{Platform, layer::program::Target};

/// Architecture, ELF machine, whether it is 64-bit, and the architecture that it also runs.
const ARCHITECTURES: [(&str, elf::Machine, bool, &str); 9] = [
    ("amd64", elf::EM_X86_64, true, "386"),
    ("386", elf::EM_386, false, ""),
    ("arm64", elf::EM_AARCH64, true, "arm"),
    ("arm", elf::EM_ARM, false, ""),
    ("riscv64", elf::EM_RISCV, true, ""),
    ("ppc64le", elf::EM_PPC64, true, ""),
    ("s390x", elf::EM_S390, true, ""),
    ("loong64", elf::EM_LOONGARCH, true, ""),
    ("mips64le", elf::EM_MIPS, true, ""),
];

/// The kernel that is to run a workload.
#[derive(Clone, Debug)]
pub struct Machine {
    pub(crate) platform: Platform,
    pub(crate) handlers: Vec<Handler>,
}

impl Machine {
    /// A kernel for `platform` with no binfmt_misc handlers.
    pub fn new(platform: Platform) -> Self {
        Self { platform, handlers: Vec::new() }
    }

    /// The machine that an image for `platform` is judged on: one of `wanted` if any runs it.
    pub fn for_image(wanted: &[Platform], platform: &Platform) -> Self {
        let best = wanted.iter().filter_map(|host| Some((host.rank(platform)?, host))).min();
        Self::new(best.map_or(platform, |(_, host)| host).clone())
    }

    pub(super) fn runs(&self, target: Target) -> bool {
        let own = ARCHITECTURES.iter().find(|(name, ..)| *name == self.platform.architecture);
        own.is_none_or(|&(name, _, _, older)| [name, older].contains(&&*architecture(target)))
    }
}

/// The name of the architecture that an ELF file is for.
pub(super) fn architecture(target: Target) -> String {
    let known = ARCHITECTURES
        .iter()
        .find(|(_, machine, is_64, _)| (machine.0, *is_64) == (target.machine, target.is_64));
    known.map_or_else(|| format!("ELF machine {}", target.machine), |(name, ..)| (*name).into())
}

/// An enabled entry of `/proc/sys/fs/binfmt_misc`.
#[derive(Clone, Debug)]
pub(crate) struct Handler {
    pub(super) interpreter: String,
    /// Flag `F`: the kernel opened the interpreter at registration, so it works in any container.
    pub(super) preloaded: bool,
    extension: Option<String>,
    offset: usize,
    magic: Vec<u8>,
    mask: Vec<u8>,
}

impl Handler {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(name));
        let bytes = |name| field(name).and_then(|text| hex::decode(text).ok()).unwrap_or_default();
        text.starts_with("enabled").then_some(Self {
            interpreter: field("interpreter ")?.into(),
            preloaded: field("flags:").is_some_and(|flags| flags.contains('F')),
            extension: field("extension ").map(String::from),
            offset: field("offset ").and_then(|text| text.parse().ok()).unwrap_or(0),
            magic: bytes("magic "),
            mask: bytes("mask "),
        })
    }

    pub(super) fn takes(&self, path: &[u8], head: &[u8]) -> bool {
        if let Some(extension) = &self.extension {
            return path.ends_with_str(extension);
        }
        let mask = self.mask.iter().chain(std::iter::repeat(&0xff));
        let head = head.get(self.offset..).unwrap_or_default();
        !self.magic.is_empty()
            && head.len() >= self.magic.len()
            && self
                .magic
                .iter()
                .zip(head)
                .zip(mask)
                .all(|((magic, byte), mask)| (magic ^ byte) & mask == 0)
    }
}
