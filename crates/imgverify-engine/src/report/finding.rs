//! One thing that a run found.

use std::{ffi::OsStr, fmt, os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

use super::{code::Code, origin::Origin};
use crate::{Digest, fs::path};

/// One cause, with the images and containers that it affects.
///
/// Its text can come from an image and hold any character: escape it for a terminal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Finding {
    /// What kind of finding this is.
    pub code: Code,
    /// How much it matters.
    pub severity: Severity,
    /// Who is at fault, where that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
    /// What was found, in one line.
    pub message: String,
    /// Why, where that can be seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The ids of the images that it affects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Digest>,
    /// The containers that it affects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub containers: Vec<Arc<Container>>,
    /// The diff ID of the layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<Digest>,
    /// The digest of the blob.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blob: Option<Digest>,
    /// The absolute path in the image.
    #[serde(flatten)]
    pub path: Option<ImagePath>,
    /// The archive, the Kubernetes manifest, or the file or folder on the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<String>,
    /// The line in `location`, if that is a Kubernetes manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// The way from the command to the point of failure.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub way: Vec<String>,
    /// What should be there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected: Option<String>,
    /// What is there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub found: Option<String>,
    /// What the runtime would print.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub symptom: Option<String>,
    /// What to do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// How many more paths have this code in this layer, past the 100 that are listed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub omitted: Option<u64>,
}

/// How much a finding matters. Only an error fails a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Worth knowing, or allowed by the user.
    Note,
    /// A risk, or something that was not checked.
    Warning,
    /// Damage, or something that will not start.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

/// A container on a node; or a container or another use of an image in a Kubernetes manifest.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Container {
    /// containerd's id. A manifest's container has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Its name in the pod.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The pod; for a manifest, the name of the object that holds the pod template.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// The pod's namespace; for a container with no pod, containerd's namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The UID of the pod, on a node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_uid: Option<String>,
    /// The start error that CRI recorded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// For a manifest, the kind of the object that `pod` names, such as `Deployment`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// For a manifest, the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// The line in `file` that names the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = self.namespace.as_ref().map(|name| format!("{name}/")).unwrap_or_default();
        if self.pod.is_none() && self.kind.is_none() {
            let name = self.name.as_deref().or(self.id.as_deref()).unwrap_or_default();
            write!(f, "container {namespace}{name}")?;
        } else {
            f.write_str(self.kind.as_deref().unwrap_or("pod"))?;
            if let Some(pod) = &self.pod {
                write!(f, " {namespace}{pod}")?;
            }
            if let Some(name) = &self.name {
                write!(f, " ({name})")?;
            }
        }
        if let (Some(file), Some(line)) = (&self.file, self.line) {
            write!(f, " at {file}:{line}")?;
        }
        Ok(())
    }
}

/// An absolute path in an image. It need not be UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(into = "PathFields", from = "PathFields")]
pub struct ImagePath(Vec<u8>);

impl ImagePath {
    /// The path with these bytes, from the image's root.
    pub fn new(rooted: &[u8]) -> Self {
        Self(path::absolute(rooted).to_vec())
    }

    /// The path. It is relative to the container's root, not to this machine's.
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl fmt::Display for ImagePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_bstr().fmt(f)
    }
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
struct PathFields {
    /// The absolute path in the image.
    path: String,
    /// The bytes of a path that is not UTF-8, in hex.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    path_hex: Option<String>,
}

impl From<ImagePath> for PathFields {
    fn from(path: ImagePath) -> Self {
        let path_hex = path.0.to_str().is_err().then(|| hex::encode(&path.0));
        Self { path: path.to_string(), path_hex }
    }
}

impl From<PathFields> for ImagePath {
    fn from(fields: PathFields) -> Self {
        let exact = fields.path_hex.and_then(|text| hex::decode(text).ok());
        Self(exact.unwrap_or_else(|| fields.path.into_bytes()))
    }
}
