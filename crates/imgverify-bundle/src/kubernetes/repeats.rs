//! Keys that a map has twice. kubectl keeps the last value and says nothing, so a missing `---`
//! or `- ` silently drops an object or a container.

use std::{
    collections::{HashMap, HashSet},
    mem,
};

use super::yaml::{Content, Field, Node};

/// A key that a map has again.
#[derive(Clone)]
pub struct Repeat {
    pub key: String,
    /// The line whose value kubectl drops.
    pub first_line: u64,
    pub line: u64,
    pub loss: Loss,
}

/// What kubectl drops because of a [`Repeat`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loss {
    /// A whole object, which runs into the next.
    Object,
    /// A value that may name an image.
    Image,
    /// Another value. Helm charts do this on purpose, to let a user override a default.
    Setting,
}

/// Leaves each key once in each map. Objects that run into each other become a list of them.
pub fn resolve(node: &mut Node, repeats: &mut Vec<Repeat>) {
    if let Content::Map(fields) = &mut node.content {
        if holds_several_objects(fields) {
            node.content = Content::List(split_objects(mem::take(fields), repeats));
        } else {
            keep_last(fields, repeats);
        }
    }
    match &mut node.content {
        Content::Scalar(_) => {}
        Content::List(items) => {
            for item in items {
                resolve(item, repeats);
            }
        }
        Content::Map(fields) => {
            for field in fields {
                if ["labels", "matchLabels", "annotations"].contains(&&*field.key) {
                    // Many charts repeat a label, and no container is lost by that.
                    resolve(&mut field.value, &mut Vec::new());
                } else {
                    resolve(&mut field.value, repeats);
                }
            }
        }
    }
}

fn holds_several_objects(fields: &[Field]) -> bool {
    let is_repeated = |key: &str| fields.iter().filter(|field| field.key == key).count() > 1;
    is_repeated("kind") && (is_repeated("apiVersion") || is_repeated("metadata"))
}

/// Starts a new object at each key that the current one already has.
fn split_objects(fields: Vec<Field>, repeats: &mut Vec<Repeat>) -> Vec<Node> {
    let object = |fields: Vec<Field>| Node {
        line: fields.first().map_or(0, |field| field.line),
        content: Content::Map(fields),
    };
    let mut objects = Vec::new();
    let mut current = Vec::new();
    let mut keys = HashSet::new();
    for field in fields {
        if keys.contains(&field.key) {
            let ended = object(mem::take(&mut current));
            repeats.push(Repeat {
                key: field.key.clone(),
                first_line: ended.line,
                line: field.line,
                loss: Loss::Object,
            });
            objects.push(ended);
            keys.clear();
        }
        keys.insert(field.key.clone());
        current.push(field);
    }
    objects.push(object(current));
    objects
}

fn keep_last(fields: &mut Vec<Field>, repeats: &mut Vec<Repeat>) {
    let mut positions = HashMap::new();
    for field in mem::take(fields) {
        let position = *positions.entry(field.key.clone()).or_insert(fields.len());
        let Some(earlier) = fields.get_mut(position) else {
            fields.push(field);
            continue;
        };
        if earlier.value.to_value() != field.value.to_value() {
            repeats.push(Repeat {
                key: field.key.clone(),
                first_line: earlier.line,
                line: field.line,
                loss: if mentions_image(earlier) { Loss::Image } else { Loss::Setting },
            });
        }
        *earlier = field;
    }
}

fn mentions_image(field: &Field) -> bool {
    let text = format!("{} {}", field.key, field.value.to_value()).to_lowercase();
    text.replace("imagepull", "").contains("image")
}
