//! What differs between the releases of containerd.

use std::path::Path;

/// A release of containerd: its major, minor and patch numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Release(pub(crate) u32, pub(crate) u32, pub(crate) u32);

impl Release {
    /// What is assumed with no evidence. A config version above 2 corrects it.
    pub(crate) const ASSUMED: Self = Self(1, 7, u32::MAX);

    /// What is assumed of a store that some containerd 2 has used.
    const ANY_2: Self = Self(2, 0, u32::MAX);

    /// Reads a daemon's version, such as `1.7.23-k3s2`.
    pub(crate) fn parse(version: &str) -> Option<Self> {
        let mut numbers = version.split(|letter: char| !letter.is_ascii_digit());
        let mut next = || numbers.next()?.parse().ok();
        Some(Self(next()?, next()?, next()?))
    }

    /// The oldest release that the plugins' folders in a stopped daemon's root allow.
    pub(crate) fn of_store(root: &Path) -> Self {
        let has_sandbox_controller = root.join("io.containerd.sandbox.controller.v1.shim").exists();
        if has_sandbox_controller { Self::ANY_2 } else { Self::ASSUMED }
    }

    /// Whether a relative import with a `*` starts at the importing file, as other imports do.
    pub(super) fn globs_beside_file(self) -> bool {
        self >= Self(1, 7, 16) || (Self(1, 6, 29)..Self(1, 7, 0)).contains(&self)
    }

    /// The highest `version` that it takes in its config, where that is known.
    pub(super) fn newest_config_version(self) -> Option<i64> {
        match self {
            Self::ASSUMED | Self::ANY_2 => None,
            Self(1, 7, 24..) => Some(2),
            Self(2, 0..=2, _) => Some(3),
            _ => None,
        }
    }

    /// The sandbox image that CRI uses unless its config names one.
    pub(crate) fn default_sandbox_image(self) -> Option<String> {
        let tag = match (self.0, self.1) {
            (1, 6) => "3.6",
            (1, 7) => "3.8",
            (2, 0 | 1) => "3.10",
            (2, 2) => "3.10.1",
            (2, 3) => "3.10.2",
            _ => return None,
        };
        Some(format!("registry.k8s.io/pause:{tag}"))
    }
}
