//! What the name of a field, flag or variable says about its value.

use crate::kubernetes::yaml::{Content, Node};

/// How likely a value is to be an image, by its name alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// A container or its `image`, where even `busybox` is an image.
    Container,
    /// A name that ends in "image": `--engine-image`, `baseImage`, `imageName`.
    Image,
    /// A name with "image" elsewhere, such as `IMAGE_OF_AGENT` or `IMAGE_SERVICE`.
    Related,
    Nothing,
    /// A secret, an address, prose, or images that are named so as not to be pulled.
    Excluded,
}

const IMAGE: [&str; 3] = ["image", "images", "img"];

/// Fields that hold containers, in pods, Argo Workflows and Tekton.
const CONTAINERS: [&str; 7] =
    ["container", "containers", "initContainers", "script", "sidecar", "sidecars", "steps"];

/// Words that may follow "image" and still mean the image itself.
const SAME_AS_IMAGE: [&str; 5] = ["name", "ref", "reference", "override", "spec"];

/// Names that end in one of these never hold an image.
const NO_IMAGE: [&str; 33] = [
    "addr",
    "address",
    "apikey",
    "auth",
    "comment",
    "cred",
    "credential",
    "credentials",
    "creds",
    "description",
    "dsn",
    "endpoint",
    "example",
    "host",
    "key",
    "login",
    "message",
    "model",
    "pass",
    "passwd",
    "password",
    "prefix",
    "pw",
    "pwd",
    "registry",
    "secret",
    "secrets",
    "summary",
    "token",
    "user",
    "userinfo",
    "username",
    "userpass",
];

/// Words that make a list of images a filter.
const FILTER: [&str; 12] = [
    "allow",
    "allowed",
    "blocked",
    "denied",
    "deny",
    "exclude",
    "excluded",
    "exempt",
    "ignore",
    "ignored",
    "skip",
    "whitelist",
];

impl Hint {
    pub fn of(name: &str) -> Self {
        let words = words(name);
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let has_image = words.iter().any(|word| IMAGE.contains(word));
        match words[..] {
            _ if has_image && words.iter().any(|word| FILTER.contains(word)) => Self::Excluded,
            // The Operator Lifecycle Manager's convention.
            ["related", "image", ..] => Self::Image,
            [.., last] if IMAGE.contains(&last) => Self::Image,
            [.., image, last] if IMAGE.contains(&image) && SAME_AS_IMAGE.contains(&last) => {
                Self::Image
            }
            [.., last] if NO_IMAGE.contains(&last) => Self::Excluded,
            // IMAGE_PROXY_URL is an address, and IMAGE_URL may be an image.
            [.., before, "url" | "uri"] if !IMAGE.contains(&before) => Self::Nothing,
            _ if has_image => Self::Related,
            _ => Self::Nothing,
        }
    }

    /// The hint for the field `key` of a map that has this hint.
    pub fn for_field(self, key: &str, value: &Node) -> Self {
        let is_scalar = matches!(value.content, Content::Scalar(_));
        match (self, Self::of(key)) {
            _ if CONTAINERS.contains(&key) && !is_scalar => Self::Container,
            (Self::Image, Self::Nothing) if value.is_map() => Self::Image,
            (Self::Image, Self::Nothing) => Self::Related,
            (Self::Excluded, Self::Nothing) if is_scalar => Self::Excluded,
            (_, own) => own,
        }
    }

    /// The hint that `--flag`, `key:` or `name=` gives for the word after it.
    pub fn of_flag_or_key(word: &str) -> Option<Self> {
        let is_flag = word.starts_with('-') && !word.contains('=');
        if !is_flag && !word.ends_with([':', '=']) {
            return None;
        }
        match Self::of(word) {
            Self::Nothing => None,
            hint => Some(hint),
        }
    }
}

/// Whether a name with these words is that of images which are named so as not to be pulled.
pub fn is_filter(words: &[String]) -> bool {
    words.iter().any(|word| FILTER.contains(&word.as_str()))
}

/// The lowercase words of `kebab-case`, `SNAKE_CASE`, `dotted.names` and `camelCase`.
pub fn words(name: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut previous = ' ';
    for c in name.chars() {
        let starts_word = c.is_ascii_uppercase() && !previous.is_ascii_uppercase();
        if starts_word || !c.is_ascii_alphanumeric() {
            words.push(String::new());
        }
        if let Some(word) = words.last_mut()
            && c.is_ascii_alphanumeric()
        {
            word.push(c.to_ascii_lowercase());
        }
        previous = c;
    }
    words.retain(|word| !word.is_empty());
    // CSIImage, initimage and CONTAINERREGISTRY.
    for end in ["image", "registry"] {
        if let Some(last) = words.last_mut()
            && last.len() > end.len()
            && last.ends_with(end)
        {
            last.truncate(last.len() - end.len());
            words.push(end.into());
        }
    }
    words
}
