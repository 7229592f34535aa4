//! What a kernel can execute: its own CPU's programs, and what binfmt_misc hands on.

use bstr::ByteSlice;
use imgverify_engine::{Platform, layer::program::Target};
use object::elf;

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
    pub platform: Platform,
    pub handlers: Vec<Handler>,
    /// The x86-64 level, from 1 to 4, if it is known.
    pub cpu_level: Option<u32>,
    /// The page size, or the smallest that Linux has.
    pub page_size: u64,
}

impl Machine {
    /// A kernel for `platform` with no binfmt_misc handlers.
    pub fn new(platform: Platform) -> Self {
        Self { platform, handlers: Vec::new(), cpu_level: None, page_size: 4096 }
    }

    /// The machine that an image for `platform` is judged on: one of `wanted` if any runs it.
    pub fn for_image(wanted: &[Platform], platform: &Platform) -> Self {
        let best = wanted.iter().filter_map(|host| Some((host.rank(platform)?, host))).min();
        let Some((_, host)) = best else { return Self::new(platform.clone()) };
        // Plain linux/amd64 stands for any such machine.
        let cpu_level =
            host.to_string().strip_prefix("linux/amd64/v").and_then(|level| level.parse().ok());
        Self { cpu_level, ..Self::new(host.clone()) }
    }

    /// Takes the page size of the kernel that this process runs on, and its CPU's level unless one was named.
    pub fn on_this_host(self) -> Self {
        if self.platform.architecture() != Platform::host().architecture() {
            return self;
        }
        let page_size = rustix::param::page_size() as u64;
        Self { cpu_level: self.cpu_level.or_else(own_cpu_level), page_size, ..self }
    }

    pub(crate) fn runs(&self, target: Target) -> bool {
        let own = ARCHITECTURES.iter().find(|(name, ..)| *name == self.platform.architecture());
        own.is_none_or(|&(name, _, _, older)| [name, older].contains(&&*architecture(target)))
    }
}

/// The highest level of the x86-64 psABI whose instructions this CPU has.
#[cfg(target_arch = "x86_64")]
fn own_cpu_level() -> Option<u32> {
    macro_rules! has {
        ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
    }
    let higher_levels = [
        has!("cmpxchg16b", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"),
        has!("avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe"),
        has!("avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    ];
    Some(1 + higher_levels.into_iter().take_while(|has| *has).count() as u32)
}

#[cfg(not(target_arch = "x86_64"))]
fn own_cpu_level() -> Option<u32> {
    None
}

/// The name of the architecture that an ELF file is for.
pub(crate) fn architecture(target: Target) -> String {
    let known = ARCHITECTURES
        .iter()
        .find(|(_, machine, is_64, _)| (machine.0, *is_64) == (target.machine, target.is_64));
    known.map_or_else(|| format!("ELF machine {}", target.machine), |(name, ..)| (*name).into())
}

/// An enabled entry of `/proc/sys/fs/binfmt_misc`.
#[derive(Clone, Debug)]
pub struct Handler {
    pub(crate) interpreter: String,
    /// Flag `F`: the kernel opened the interpreter at registration, so it works in any container.
    pub(crate) preloaded: bool,
    extension: Option<String>,
    offset: usize,
    magic: Vec<u8>,
    mask: Vec<u8>,
}

impl Handler {
    pub fn parse(text: &str) -> Option<Self> {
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

    pub(crate) fn takes(&self, path: &[u8], head: &[u8]) -> bool {
        if let Some(extension) = &self.extension {
            return path.ends_with_str(extension);
        }
        let mask = self.mask.iter().chain(std::iter::repeat(&0xff));
        let head = head.get(self.offset..).unwrap_or_default();
        let mut bytes = self.magic.iter().zip(head).zip(mask);
        !self.magic.is_empty()
            && head.len() >= self.magic.len()
            && bytes.all(|((magic, byte), mask)| (magic ^ byte) & mask == 0)
    }
}
