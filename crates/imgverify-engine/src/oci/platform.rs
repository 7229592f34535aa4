//! Platforms, normalised and matched as containerd does.

use std::{fmt, str::FromStr};

use crate::{Error, run::error};

/// An operating system and CPU architecture, written `linux/amd64` or `linux/arm/v7`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Platform {
    pub(crate) os: String,
    pub(crate) architecture: String,
    variant: String,
}

impl Platform {
    /// The platform of this machine, as a containerd built like this program would see it. A
    /// 32-bit program on a 64-bit kernel gets the 32-bit platform.
    pub fn host() -> Self {
        let kernel = Self::kernel();
        if cfg!(target_pointer_width = "32") { kernel.in_32_bits() } else { kernel }
    }

    /// The platform of the running kernel.
    pub fn kernel() -> Self {
        Self::of_machine(&rustix::system::uname().machine().to_string_lossy())
    }

    fn of_machine(machine: &str) -> Self {
        match machine {
            "armv5tel" | "armv5tejl" => Self::new("linux", "arm", "v5"),
            "armv6l" => Self::new("linux", "arm", "v6"),
            "armv7l" => Self::new("linux", "arm", "v7"),
            "armv8l" => Self::new("linux", "arm", "v8"),
            "loongarch64" => Self::new("linux", "loong64", ""),
            machine => Self::new("linux", machine, ""),
        }
    }

    /// What a 32-bit containerd on this platform calls its own. The variant is still the CPU's.
    pub fn in_32_bits(&self) -> Self {
        match self.architecture.as_str() {
            "amd64" => Self::new(&self.os, "386", ""),
            "arm64" => Self::new(&self.os, "arm", "v8"),
            _ => self.clone(),
        }
    }

    /// A platform from its parts, with aliases such as `x86_64` normalised. `variant` may be empty.
    pub fn new(os: &str, architecture: &str, variant: &str) -> Self {
        let (architecture, variant) = (architecture.to_lowercase(), variant.to_lowercase());
        let level = variant.trim_start_matches('v');
        let (architecture, level) = match (architecture.as_str(), level) {
            ("i386" | "i686", _) => ("386", ""),
            ("x86_64" | "x86-64" | "amd64", "1") => ("amd64", ""),
            ("x86_64" | "x86-64", _) => ("amd64", level),
            ("aarch64" | "arm64", "8" | "8.0") => ("arm64", ""),
            ("aarch64", _) => ("arm64", level),
            ("armhf", _) | ("arm", "") => ("arm", "7"),
            ("armel", _) => ("arm", "6"),
            other => other,
        };
        Self {
            os: if os.is_empty() { "linux".into() } else { os.to_lowercase() },
            architecture: architecture.into(),
            variant: if level.is_empty() { String::new() } else { format!("v{level}") },
        }
    }

    /// How well an image for `image` suits this platform: 0 is best, and `None` does not run.
    pub fn rank(&self, image: &Platform) -> Option<u32> {
        if self.os != image.os {
            return None;
        }
        match (self.architecture.as_str(), image.architecture.as_str()) {
            _ if self == image => Some(0),
            ("amd64", "amd64") | ("arm", "arm") | ("arm64", "arm64") => {
                self.level()?.checked_sub(image.level()?)
            }
            ("amd64", "386") => Some(1000),
            ("arm64", "arm") => 1080u32.checked_sub(image.level()?).filter(|rank| *rank >= 1000),
            _ => None,
        }
    }

    /// The variant in tenths, so that v8.2 sorts between v8 and v9.
    fn level(&self) -> Option<u32> {
        let Some(number) = self.variant.strip_prefix('v') else {
            return Some(if self.architecture == "arm64" { 80 } else { 10 });
        };
        let (major, minor) = number.split_once('.').unwrap_or((number, "0"));
        Some(u32::from(major.parse::<u8>().ok()?) * 10 + u32::from(minor.parse::<u8>().ok()?))
    }

    /// The operating system, such as `linux`.
    pub fn os(&self) -> &str {
        &self.os
    }

    /// The architecture by Go's name, such as `arm64`, without its variant.
    pub fn architecture(&self) -> &str {
        &self.architecture
    }

    /// Whether its operating system is Linux, the only one whose starts can be checked.
    pub fn is_linux(&self) -> bool {
        self.os == "linux"
    }

    /// Attestation manifests carry `unknown/unknown`, and are never run.
    pub fn is_attestation(&self) -> bool {
        self.architecture == "unknown"
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)?;
        if self.variant.is_empty() { Ok(()) } else { write!(f, "/{}", self.variant) }
    }
}

impl FromStr for Platform {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts: Vec<_> = text.trim().split('/').collect();
        match parts[..] {
            [os, architecture] if !parts.contains(&"") => Ok(Self::new(os, architecture, "")),
            [os, architecture, variant] if !parts.contains(&"") => {
                Ok(Self::new(os, architecture, variant))
            }
            _ => Err(error::input(text, "write a platform as linux/amd64 or linux/arm/v7")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(host: &str, image: &str) -> Option<u32> {
        host.parse::<Platform>().unwrap().rank(&image.parse().unwrap())
    }

    #[test]
    fn matching_is_as_loose_as_containerds() {
        for (host, image, runs) in [
            ("linux/amd64", "linux/x86_64", true),
            ("linux/amd64", "linux/386", true),
            ("linux/amd64", "linux/amd64/v1", true),
            ("linux/amd64", "linux/amd64/v3", false),
            ("linux/amd64/v3", "linux/amd64", true),
            ("linux/amd64", "linux/arm64", false),
            ("linux/amd64", "windows/amd64", false),
            ("linux/aarch64", "linux/arm64/v8", true),
            ("linux/arm64", "linux/arm/v7", true),
            ("linux/arm/v7", "linux/arm/v5", true),
            ("linux/arm/v6", "linux/arm", false),
        ] {
            assert_eq!(rank(host, image).is_some(), runs, "{image} on {host}");
        }
    }

    #[test]
    fn a_32_bit_system_keeps_the_variant_of_its_cpu() {
        for (machine, expected) in [
            ("aarch64", "linux/arm/v8"),
            ("armv7l", "linux/arm/v7"),
            ("armv6l", "linux/arm/v6"),
            ("x86_64", "linux/386"),
            ("riscv64", "linux/riscv64"),
        ] {
            assert_eq!(Platform::of_machine(machine).in_32_bits().to_string(), expected);
        }
    }

    #[test]
    fn the_nearest_platform_ranks_first() {
        assert!(rank("linux/arm64", "linux/arm64") < rank("linux/arm64", "linux/arm/v7"));
        assert!(rank("linux/arm64", "linux/arm/v7") < rank("linux/arm64", "linux/arm/v6"));
    }
}
