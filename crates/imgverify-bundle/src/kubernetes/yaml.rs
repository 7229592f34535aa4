//! YAML and JSON as kubectl reads them, with the line of each value.

use std::fmt;

use imgverify_engine::report::text;
use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::{
    Spanned,
    options::{DuplicateKeyPolicy, NonFiniteFloatPolicy},
};

use crate::pasting;

/// A value, and the line that it starts on. It may hold secrets, so there is no `Debug`.
pub struct Node {
    pub line: u64,
    pub content: Content,
}

pub enum Content {
    Scalar(Value),
    List(Vec<Node>),
    /// In the order of the text. A key can repeat.
    Map(Vec<Field>),
}

pub struct Field {
    pub key: String,
    /// The line of the key.
    pub line: u64,
    pub value: Node,
}

/// Why a text is not YAML.
pub struct SyntaxError {
    pub line: Option<u64>,
    /// The parser's message, without any value that it quotes.
    pub reason: String,
}

/// What [`Node::get`] gives for a key that is not there.
static ABSENT: Node = Node { line: 0, content: Content::Scalar(Value::Null) };

impl Node {
    /// The value of `key`, or null.
    pub fn get(&self, key: &str) -> &Self {
        let field = self.fields().iter().rfind(|field| field.key == key);
        field.map_or(&ABSENT, |field| &field.value)
    }

    pub fn fields(&self) -> &[Field] {
        match &self.content {
            Content::Map(fields) => fields,
            _ => &[],
        }
    }

    pub fn items(&self) -> &[Self] {
        match &self.content {
            Content::List(items) => items,
            _ => &[],
        }
    }

    pub fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Scalar(Value::Null))
    }

    pub fn as_str(&self) -> Option<&str> {
        match &self.content {
            Content::Scalar(value) => value.as_str(),
            _ => None,
        }
    }

    /// A string, number or boolean as text, unless it is blank.
    pub fn scalar(&self) -> Option<String> {
        let Content::Scalar(value) = &self.content else { return None };
        let text = super::value::scalar(value)?;
        if text.trim().is_empty() { None } else { Some(text.trim().into()) }
    }

    pub fn to_value(&self) -> Value {
        match &self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_value).collect(),
            Content::Map(fields) => {
                fields.iter().map(|field| (field.key.clone(), field.value.to_value())).collect()
            }
        }
    }

    /// Changes the line of this value and of all that it holds.
    pub fn renumber(&mut self, new: &dyn Fn(u64) -> u64) {
        self.line = new(self.line);
        match &mut self.content {
            Content::Scalar(_) => {}
            Content::List(items) => {
                for item in items {
                    item.renumber(new);
                }
            }
            Content::Map(fields) => {
                for field in fields {
                    field.line = new(field.line);
                    field.value.renumber(new);
                }
            }
        }
    }
}

/// The documents of a text.
pub fn parse(text: &str) -> Result<Vec<Node>, SyntaxError> {
    let mut documents = Vec::new();
    let mut lines_before = 0;
    for part in split_json(text).unwrap_or_else(|| vec![text]) {
        let parsed: Vec<Spanned<Content>> =
            serde_saphyr::from_multiple_with_options(part, options(part.len()))
                .map_err(|error| syntax_error(&error, part, lines_before))?;
        for document in parsed {
            let mut document = Node::from(document);
            document.renumber(&|line| lines_before + line);
            documents.push(document);
        }
        lines_before += part.matches('\n').count() as u64;
    }
    Ok(documents)
}

fn syntax_error(error: &serde_saphyr::Error, text: &str, lines_before: u64) -> SyntaxError {
    let line = error.location().map(|at| at.line());
    let reason = match line.and_then(|line| pasting::cause_of_error(text, line)) {
        Some(trace) => trace.into(),
        None => text::without_values(&error.without_snippet().to_string()),
    };
    SyntaxError { line: line.map(|line| lines_before + line), reason }
}

/// JSON objects in a row, as jq writes them, are no YAML, though each is. kubectl takes them.
fn split_json(text: &str) -> Option<Vec<&str>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let mut parts = Vec::new();
    let mut start = 0;
    while let Some(value) = values.next() {
        value.ok()?;
        parts.push(&text[start..values.byte_offset()]);
        start = values.byte_offset();
    }
    Some(parts)
}

fn options(text_size: usize) -> serde_saphyr::Options {
    // Aliases may multiply a text only so far, because every string in a ConfigMap is parsed too.
    let most_nodes = (1_000 + 20 * text_size).min(5_000_000);
    serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        budget: serde_saphyr::budget! {
            max_documents: 100_000,
            max_nodes: most_nodes,
            max_events: 2 * most_nodes,
            max_total_scalar_bytes: 20 * most_nodes,
            max_depth: 128,
            enforce_alias_anchor_ratio: false,
        },
        // A commit hash such as 123e456 is a string to kubectl.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        // And defaultMode: 0755 is octal.
        legacy_octal_numbers: true,
    }
}

impl From<Spanned<Content>> for Node {
    fn from(spanned: Spanned<Content>) -> Self {
        Self { line: spanned.defined.line(), content: spanned.value }
    }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_none<E: de::Error>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Content, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element::<Spanned<Content>>()? {
            items.push(item.into());
        }
        Ok(Content::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Content, A::Error> {
        let mut fields = Vec::new();
        while let Some((key, value)) = map.next_entry::<Spanned<String>, Spanned<Content>>()? {
            fields.push(Field { line: key.defined.line(), key: key.value, value: value.into() });
        }
        Ok(Content::Map(fields))
    }
}
