//! An image that a map gives in parts, such as `registry`, `repository` and `tag`.

use super::{Named, form::Form, hint::Hint};
use crate::kubernetes::yaml::Node;

/// The fields that hold the parts. Where several are there, the first counts.
const REGISTRY: [&str; 3] = ["registry", "imageRegistry", "hub"];
const REPOSITORY: [&str; 4] = ["repository", "imageRepository", "repo", "imageRepo"];
const IMAGE: [&str; 3] = ["image", "imageName", "baseImage"];
const TAG: [&str; 3] = ["tag", "imageTag", "imageVersion"];
const DIGEST: [&str; 3] = ["digest", "imageDigest", "sha"];

/// An image, and the fields that it was put together from.
pub struct Joined {
    pub image: Named,
    pub line: u64,
    pub keys: Vec<&'static str>,
}

struct Part {
    key: &'static str,
    line: u64,
    text: String,
}

/// The image that the fields of `map` give together. `hint` is that of the map's own name.
pub fn in_parts(hint: Hint, map: &Node) -> Option<Joined> {
    let is_called_image = hint == Hint::Image;
    let mut repository = part(map, &REPOSITORY);
    let mut image = part(map, &IMAGE);
    let mut tag = part(map, &TAG);
    let digest = part(map, &DIGEST);

    // Beside an image that has its tag, a repository is one of source code.
    if image.as_ref().is_some_and(|image| image.text.contains(':')) {
        repository = None;
    }
    // Elsewhere, `name` and `version` are those of something else.
    if is_called_image && image.is_none() && !is_whole(repository.as_ref()) {
        image = part(map, &["name"]);
    }
    let is_about_image = is_called_image || image.is_some();
    let has_tag_field = tag.is_some();
    if tag.is_none() && is_about_image {
        tag = part(map, &["version"]);
    }
    let is_chart = !map.get("chart").is_null();
    if !is_about_image && (is_chart || (tag.is_none() && digest.is_none())) {
        return None;
    }

    let names = name_parts([part(map, &REGISTRY), repository, image]);
    let line = names.last()?.line;
    let name = names.iter().map(|part| part.text.trim_end_matches('/')).collect::<Vec<_>>();
    let name = name.join("/");
    let form = Form::of(&name)?;
    // `image: ubuntu` with `version: 22.04` is more likely a machine's.
    let is_plain_word = !form.is_pinned() && !form.could_be_repository();
    let is_surely_tagged = has_tag_field && !form.has_path() && is_about_image;
    if is_plain_word && !is_surely_tagged {
        return None;
    }

    let full = match (&digest, &tag) {
        (Some(digest), _) if !name.contains('@') => {
            format!("{name}@sha256:{}", digest.text.trim_start_matches("sha256:"))
        }
        _ if form.is_pinned() => name.clone(),
        (_, Some(tag)) if tag.text.starts_with("sha256:") => format!("{name}@{}", tag.text),
        (_, Some(tag)) => format!("{name}:{}", tag.text),
        (_, None) => name.clone(),
    };
    // A version such as ">=1.2" still leaves the repository.
    let image = Form::of(&full).unwrap_or(form).named();
    let keys = names.iter().chain(&tag).chain(&digest).map(|part| part.key).collect();
    Some(Joined { image, line, keys })
}

fn part(map: &Node, keys: &[&'static str]) -> Option<Part> {
    keys.iter().find_map(|&key| {
        let value = map.get(key);
        Some(Part { key, line: value.line, text: value.scalar()? })
    })
}

/// Whether a repository has both an owner and a name, so that no `name` can be missing from it.
fn is_whole(repository: Option<&Part>) -> bool {
    let path = repository.map_or("", |part| without_host(&part.text));
    path.contains('/')
}

fn without_host(name: &str) -> &str {
    let (first, rest) = name.split_once('/').unwrap_or((name, ""));
    if first.contains(['.', ':']) { rest } else { name }
}

/// Drops the parts before one that has its own host, and a registry that stands alone.
fn name_parts([registry, repository, image]: [Option<Part>; 3]) -> Vec<Part> {
    let mut names = Vec::new();
    if repository.is_none() && image.is_none() {
        return names;
    }
    for part in [registry, repository, image].into_iter().flatten() {
        let has_host = part.text.contains('/') && without_host(&part.text) != part.text;
        // A URL is that of a chart or of source code.
        if part.text.contains("://") {
            continue;
        }
        if has_host {
            names.clear();
        }
        names.push(part);
    }
    names
}
