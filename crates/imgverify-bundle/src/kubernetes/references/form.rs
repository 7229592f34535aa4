//! What the spelling of a value says about whether it is an image.

use imgverify_engine::oci::name::Reference;

use super::Named;

/// Hosts of source code and of label keys, which have paths with tags or values too.
const NO_REGISTRIES: [&str; 5] =
    ["bitbucket.org", "github.com", "gitlab.com", "golang.org", "kubernetes.io"];

/// Ends of hosts that serve nothing but images.
const REGISTRIES: [&str; 9] = [
    "azurecr.io",
    "docker.io",
    "gcr.io",
    "ghcr.io",
    "mcr.microsoft.com",
    "nvcr.io",
    "pkg.dev",
    "public.ecr.aws",
    "quay.io",
];

/// Registries at which every repository has an owner.
const WITH_OWNERS: [&str; 5] = ["gcr.io", "ghcr.io", "nvcr.io", "public.ecr.aws", "quay.io"];

/// Suffixes of pictures and disks, which fields called `image` hold too.
const FILE_SUFFIXES: [&str; 12] =
    ["gif", "git", "gz", "ico", "img", "iso", "jpeg", "jpg", "png", "qcow2", "svg", "webp"];

/// A valid image reference, as it was written.
pub struct Form<'a> {
    reference: Reference,
    host: Option<&'a str>,
    path: &'a str,
    tag: Option<&'a str>,
}

impl<'a> Form<'a> {
    pub fn of(text: &'a str) -> Option<Self> {
        let reference = Reference::parse(text)?;
        let name = text.split_once('@').map_or(text, |(name, _)| name);
        let (name, tag) = match name.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (name, None),
        };
        let (host, path) = match name.split_once('/') {
            Some((host, path)) if host == "localhost" || host.contains(['.', ':']) => {
                (Some(host), path)
            }
            _ => (None, name),
        };
        let form = Self { reference, host, path, tag };
        let is_other_host = NO_REGISTRIES.iter().any(|other| form.is_at(other));
        if (is_other_host && !form.is_at_registry()) || form.is_address() {
            return None;
        }
        Some(form)
    }

    /// The image that kubelet would pull.
    pub fn exact(&self) -> Named {
        Named::Exact(self.reference.to_string())
    }

    pub fn named(&self) -> Named {
        if self.is_pinned() {
            self.exact()
        } else {
            Named::AnyTag(self.reference.repository.clone())
        }
    }

    /// Whether it has a tag or a digest.
    pub fn is_pinned(&self) -> bool {
        self.tag.is_some() || self.reference.digest.is_some()
    }

    pub fn has_host(&self) -> bool {
        self.host.is_some()
    }

    /// Whether it is only the owner of repositories, such as `quay.io/prometheus`.
    pub fn is_owner(&self) -> bool {
        self.host.is_some_and(|host| WITH_OWNERS.contains(&host)) && !self.path.contains('/')
    }

    pub fn has_path(&self) -> bool {
        self.host.is_some() || self.path.contains('/')
    }

    /// Whether it is `HOST/PATH` or Docker Hub's `OWNER/NAME`, and no file.
    pub fn could_be_repository(&self) -> bool {
        let suffix = self.path.rsplit_once('.').map(|(_, suffix)| suffix);
        let is_file = suffix.is_some_and(|suffix| FILE_SUFFIXES.contains(&suffix));
        let is_on_hub =
            self.path.matches('/').count() == 1 && !self.path.contains(char::is_uppercase);
        !is_file && (self.host.is_some() || is_on_hub)
    }

    /// Whether nothing but an image is spelled like this.
    pub fn is_unmistakable(&self) -> bool {
        if self.reference.digest.is_some() {
            return true;
        }
        let Some(tag) = self.tag else { return false };
        let has_fitting_tag = match self.host {
            Some(_) => self.is_at_registry() || is_version(tag),
            // `bucket/key:2024.01` is spelled like an image on Docker Hub.
            None => is_version(tag) && (tag == "latest" || tag.matches('.').count() >= 2),
        };
        has_fitting_tag && self.could_be_repository()
    }

    pub fn has_version(&self) -> bool {
        self.tag.is_some_and(is_version)
    }

    /// `10.0.0.1:5000`, `db.example.com:443`, `redis:6379` and `12:30`.
    fn is_address(&self) -> bool {
        let has_letter = self.path.contains(|c: char| c.is_ascii_lowercase());
        match self.tag.map(str::parse::<u16>) {
            _ if !has_letter => true,
            _ if self.has_path() => false,
            Some(Ok(_)) if self.path.contains('.') || self.path == "localhost" => true,
            // Tags that are a bare number are major versions and years.
            Some(Ok(number)) => matches!(number, 80 | 443 | 1000..2000 | 2100..),
            _ => false,
        }
    }

    pub fn is_at_registry(&self) -> bool {
        let host = self.host.unwrap_or_default();
        let is_called_one = host.starts_with("registry.") || host.contains(".dkr.ecr.");
        is_called_one || REGISTRIES.iter().any(|registry| self.is_at(registry))
    }

    fn is_at(&self, domain: &str) -> bool {
        let before = self.host.and_then(|host| host.strip_suffix(domain));
        before.is_some_and(|before| before.is_empty() || before.ends_with('.'))
    }
}

/// `latest`, `v2` and `1.27-alpine`, but no port, no IP address and no `v3ryS3cret`.
fn is_version(tag: &str) -> bool {
    let number = tag.trim_start_matches('v');
    let first_part = number.split(['.', '-', '_']).next().unwrap_or_default();
    let is_numbered = first_part.parse::<u64>().is_ok();
    let is_marked = tag.starts_with('v') || tag.contains('.');
    tag == "latest" || (is_numbered && is_marked && tag.parse::<std::net::Ipv4Addr>().is_err())
}
