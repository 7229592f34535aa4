//! Images that are given in parts, such as `registry`, `repository` and `tag`.
//!
//! Settings whose names have the same stem are the parts of one image. A name with no host may
//! also lie under a registry that several images share.

use std::collections::{BTreeMap, btree_map::Entry};

use super::{
    Named, Otherwise,
    form::Form,
    hint::{self, Hint},
    settings::{self, Role, Setting, starts_with_host},
};
use crate::kubernetes::yaml::Node;

/// Stems of what has a repository and a tag at a registry, and is run by no node.
const ARTIFACTS: [&str; 9] =
    ["artifact", "bundle", "chart", "charts", "db", "helm", "model", "oci", "policy"];

/// An image, and the settings that it was put together from.
pub struct Joined {
    pub image: Named,
    pub otherwise: Option<Otherwise>,
    pub line: u64,
    pub positions: Vec<usize>,
    /// Whether the other fields of its map, such as a pull policy, are about this image.
    pub owns_map: bool,
}

impl Joined {
    /// An image that one value names.
    pub fn whole(image: Named, line: u64) -> Self {
        Self { image, otherwise: None, line, positions: Vec::new(), owns_map: false }
    }
}

/// What the images in a part of a document have in common.
#[derive(Clone)]
pub struct Shared {
    /// A host, a path at one, or an owner on Docker Hub.
    registry: String,
    /// Whether it is called a repository. It then ends in an owner, so it is not for `OWNER/NAME`.
    has_owner: bool,
    /// For the images that have none. It counts only if it stands beside the registry.
    tag: Option<String>,
}

impl Shared {
    /// What `map` gives to all that it holds: by its own fields, or those of a `global` in it.
    pub fn in_map(map: &Node, hint: Hint) -> Option<Self> {
        Parts::of(settings::in_map(map, &[]), hint).shared_by_all().or_else(|| in_globals(map))
    }

    /// Where an image lies that is written as `name`, unless it has a host of its own.
    pub fn place(&self, name: &str) -> Option<Named> {
        let form = Form::of(name)?;
        if form.has_host() || (self.has_owner && form.has_path()) {
            return None;
        }
        let tag = if form.is_pinned() { None } else { self.tag.as_ref() };
        let tag = tag.map(|tag| format!(":{tag}")).unwrap_or_default();
        Some(Form::of(&format!("{}/{name}{tag}", self.registry))?.named())
    }
}

fn in_globals(map: &Node) -> Option<Shared> {
    let maps = map.fields().iter().filter(|field| field.value.is_map());
    maps.filter(|field| settings::is_for_all(&field.key)).find_map(|field| {
        let parts = Parts::of(settings::in_map(&field.value, &[]), Hint::of(&field.key));
        // The registry in `image: {registry, repository, tag}` is that image's alone.
        if parts.groups.get(&[][..]).is_some_and(|group| group.join(None).is_some()) {
            return None;
        }
        parts.shared_by_all().or_else(|| in_globals(&field.value))
    })
}

/// The settings of one map, list or text, by their stems.
pub struct Parts {
    groups: BTreeMap<Vec<String>, Group>,
}

impl Parts {
    /// `hint` is that of the name of what holds the settings.
    pub fn of(settings: Vec<Setting>, hint: Hint) -> Self {
        let mut groups: BTreeMap<_, Group> = BTreeMap::new();
        for setting in settings {
            let group = groups.entry(setting.stem.clone()).or_default();
            group.is_called_image = hint == Hint::Image && setting.is_field;
            group.is_void |= setting.role == Role::Enabled && setting.text == "false";
            group.is_void |= hint::is_filter(&setting.stem);
            match group.parts.entry(setting.role) {
                Entry::Vacant(place) => drop(place.insert(setting)),
                Entry::Occupied(_) if setting.is_field => {}
                Entry::Occupied(first) => group.is_void |= first.get().text != setting.text,
            }
        }
        Self { groups }
    }

    pub fn shared_by_all(&self) -> Option<Shared> {
        self.groups.get(&[][..])?.shared()
    }

    /// The images that they name. `outer` is what is shared around them.
    pub fn join(&self, outer: Option<&Shared>) -> Vec<Joined> {
        let shared: BTreeMap<_, _> = self
            .groups
            .iter()
            .filter_map(|(stem, group)| Some((&stem[..], group.shared()?)))
            .collect();
        let mut images = Vec::new();
        for (stem, group) in &self.groups {
            // CSI_REGISTRY is that of CSI_ATTACHER_IMAGE. The longest stem counts.
            let nearest = (0..=stem.len()).rev().find_map(|length| shared.get(&stem[..length]));
            images.extend(group.join(nearest.or(outer)));
        }
        images
    }
}

/// The settings that have one stem.
#[derive(Default)]
struct Group {
    parts: BTreeMap<Role, Setting>,
    /// Whether they are the fields of a map with a name such as `image`.
    is_called_image: bool,
    /// Whether it is switched off, is a filter, or has two values for one part.
    is_void: bool,
}

impl Group {
    fn get(&self, role: Role) -> Option<&Setting> {
        self.parts.get(&role)
    }

    fn shared(&self) -> Option<Shared> {
        let image = self.get(Role::Image);
        let is_one_image = image.is_some() || self.join(None).is_some();
        let repository =
            if image.is_none() && is_one_image { None } else { self.get(Role::Repository) };
        let registry = self.get(Role::Registry).or(self.get(Role::Base));
        let names = from_last_host([registry, repository]);
        // A `registry` with no host is more often one of services, such as consul.
        let first = names.first()?;
        let is_owner = first.role == Role::Registry && first.says_image;
        if self.is_void || !(is_owner || starts_with_host(&first.text)) {
            return None;
        }
        let has_owner = repository.is_some_and(|repository| repository.text.contains('/'));
        let variant = self.get(Role::Variant).map(|variant| format!("-{}", variant.text));
        let tag = if is_one_image { None } else { self.get(Role::Tag) };
        let tag = tag.map(|tag| tag.text.clone() + variant.as_deref().unwrap_or_default());
        Some(Shared { registry: path_of(&names), has_owner, tag })
    }

    fn join(&self, shared: Option<&Shared>) -> Option<Joined> {
        let mut repository = self.get(Role::Repository);
        let mut image = self.get(Role::Image);
        // Beside an image that has its tag, a repository is more likely one of source code.
        let whole_image = image.and_then(|image| Form::of(&image.text)).filter(Form::is_pinned);
        if whole_image.is_some() {
            repository = None;
        }
        let lacks_name = !repository.is_some_and(|part| has_owner_and_name(&part.text));
        if self.is_called_image && image.is_none() && lacks_name {
            image = self.get(Role::Name);
        }
        if self.is_void {
            return None;
        }
        let last = image.or(repository)?;
        let is_about_image =
            self.is_called_image || image.is_some() || (last.says_image && !last.is_field);
        let version = if is_about_image { self.get(Role::Version) } else { None };
        let tag = self.get(Role::Tag).or(version);
        let digest = self.get(Role::Digest);

        let names = from_last_host([self.get(Role::Registry), repository, image]);
        let name = path_of(&names);
        let form = Form::of(&name)?;
        let pinned = pin(&name, &form, tag, digest);
        // A version such as ">=1.2" still leaves the repository.
        let full = if Form::of(&pinned).is_some() { &pinned } else { &name };
        let written = Form::of(full)?;
        let placed = shared.and_then(|shared| shared.place(full));

        if image.is_none() && !self.is_called_image && !self.is_one_repository(last, &written) {
            return None;
        }
        let is_one_word = !form.has_path() && !form.is_pinned();
        let is_image = if is_one_word {
            // `image: ubuntu` with `version: 22.04` is more likely a machine's.
            let has_tag = self.get(Role::Tag).is_some() && (last.is_field || written.has_version());
            is_about_image && (has_tag || matches!(placed, Some(Named::Exact(_))))
        } else {
            form.is_pinned() || form.could_be_repository()
        };
        if !is_image || (image.is_none() && form.is_owner()) {
            return None;
        }

        let otherwise = if placed.is_some() {
            Some(Otherwise::As(written.named()))
        } else if let Some(whole) = whole_image {
            Some(Otherwise::As(whole.named()))
        } else {
            let may_lack_registry = is_one_word && !(last.is_field && image.is_none());
            may_lack_registry.then_some(Otherwise::AtAnyRegistry)
        };
        Some(Joined {
            image: placed.unwrap_or(written.named()),
            otherwise,
            line: last.line,
            positions: names
                .into_iter()
                .chain(tag)
                .chain(digest)
                .map(|part| part.position)
                .collect(),
            owns_map: last.is_field,
        })
    }

    /// Whether `repository`, which has no image's name beside it, is that of one image.
    fn is_one_repository(&self, repository: &Setting, written: &Form<'_>) -> bool {
        let says_image = self.parts.values().any(|part| part.says_image);
        let is_artifact = repository.stem.iter().any(|word| ARTIFACTS.contains(&word.as_str()));
        if repository.is_field {
            written.is_pinned() && self.get(Role::Chart).is_none()
        } else if says_image {
            // IMAGE_REPOSITORY and IMAGE_TAG may be those of all images that a program knows of.
            let has_name =
                has_owner_and_name(&repository.text) || self.get(Role::Registry).is_some();
            written.is_pinned() && (has_name || !repository.stem.is_empty())
        } else {
            // Git has repositories and tags too.
            let is_at_registry = written.is_at_registry() || self.get(Role::Registry).is_some();
            written.is_pinned() && is_at_registry && !is_artifact
        }
    }
}

/// `name`, whose form is `form`, with its digest or else its tag.
fn pin(name: &str, form: &Form<'_>, tag: Option<&Setting>, digest: Option<&Setting>) -> String {
    // A shorter `sha` is that of a commit.
    let hex =
        digest.map(|part| part.text.trim_start_matches("sha256:")).filter(|hex| hex.len() == 64);
    match (hex, tag) {
        (Some(hex), _) if !name.contains('@') => format!("{name}@sha256:{hex}"),
        _ if form.is_pinned() => name.into(),
        (_, Some(tag)) if tag.text.starts_with("sha256:") => format!("{name}@{}", tag.text),
        (_, Some(tag)) => format!("{name}:{}", tag.text),
        (_, None) => name.into(),
    }
}

fn has_owner_and_name(repository: &str) -> bool {
    repository.matches('/').count() > usize::from(starts_with_host(repository))
}

/// Drops the parts before one that has its own host.
fn from_last_host<const N: usize>(parts: [Option<&Setting>; N]) -> Vec<&Setting> {
    let mut names = Vec::new();
    for part in parts.into_iter().flatten() {
        if part.text.contains('/') && starts_with_host(&part.text) {
            names.clear();
        }
        names.push(part);
    }
    names
}

fn path_of(names: &[&Setting]) -> String {
    names.iter().map(|part| part.text.as_str()).collect::<Vec<_>>().join("/")
}
