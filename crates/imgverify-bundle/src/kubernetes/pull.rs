//! When kubelet pulls an image although the node has it.

/// The policy that makes kubelet ask the registry.
#[derive(Clone, Copy)]
pub struct ForcedPull {
    /// The field that holds the policy.
    pub(super) field: &'static str,
    /// Whether the field is unset, so that the tag decides.
    pub(super) by_default: bool,
}

impl ForcedPull {
    /// Whether `image` is always pulled, when `field` of a container or volume says `policy`.
    pub fn of(image: &str, field: &'static str, policy: Option<&str>) -> Option<Self> {
        match policy.unwrap_or_default() {
            "Always" => Some(Self { field, by_default: false }),
            "" if has_tag_latest(image) => Some(Self { field, by_default: true }),
            _ => None,
        }
    }
}

/// The API server looks at the tag even beside a digest. With neither, the tag is `latest`.
fn has_tag_latest(image: &str) -> bool {
    let last = image.rsplit('/').next().unwrap_or_default();
    match last.split_once('@') {
        Some((name, _)) => name.ends_with(":latest"),
        None => last.ends_with(":latest") || !last.contains(':'),
    }
}
