//! The variables of a process or a shell.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    mem,
    sync::Arc,
};

use super::text::{self, Text};

/// What a variable holds.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) enum Value {
    #[default]
    Unset,
    Scalar(Text),
    /// An indexed array of bash, with no gaps.
    Array(Arc<[Text]>),
}

impl Value {
    pub(crate) const ANY: Self = Self::Scalar(Text::Any);

    /// What `$name` gives, or `None` if it is unset.
    pub(crate) fn text(&self) -> Option<Text> {
        match self {
            Self::Unset => None,
            Self::Scalar(text) => Some(text.clone()),
            Self::Array(items) => items.first().cloned(),
        }
    }

    /// What `"${name[@]}"` gives.
    pub(crate) fn items(&self) -> Vec<Text> {
        match self {
            Self::Unset => Vec::new(),
            Self::Scalar(text) => vec![text.clone()],
            Self::Array(items) => items.to_vec(),
        }
    }

    /// The cost, in bytes, of copying it or comparing it.
    pub(crate) fn weight(&self) -> usize {
        match self {
            Self::Unset => 8,
            Self::Scalar(text) => text.weight(),
            Self::Array(items) => text::weight(items),
        }
    }

    fn join(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Unset, Self::Unset) => Self::Unset,
            (Self::Scalar(own), Self::Scalar(other)) => Self::Scalar(own.join(other)),
            (Self::Array(own), Self::Array(other)) => {
                Self::Array(text::join_lists(own, other).into())
            }
            _ => Self::ANY,
        }
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Variable {
    pub(crate) value: Value,
    pub(crate) exported: bool,
    pub(crate) read_only: bool,
    /// It has an attribute that changes what is assigned, such as that of `declare -i`.
    pub(crate) converts: bool,
}

impl Variable {
    pub(crate) fn exported(value: Value) -> Self {
        Self { value, exported: true, ..Self::default() }
    }

    pub(crate) fn join(&self, other: &Self) -> Self {
        Self {
            value: if self.exported == other.exported {
                self.value.join(&other.value)
            } else {
                Value::ANY
            },
            exported: self.exported || other.exported,
            read_only: self.read_only || other.read_only,
            converts: self.converts || other.converts,
        }
    }
}

/// What is known of the variables that are not listed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Unlisted {
    /// They are unset.
    #[default]
    Unset,
    /// They are unset, except for those that kubelet adds for Services.
    Services,
    /// Any may be set.
    Unknown,
}

/// Variables by name. They may be secrets, so there is no `Debug`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Environment {
    /// Those that the container began with. They may be thousands, so no process copies them.
    base: Arc<BTreeMap<Arc<str>, Variable>>,
    /// Those that were set since.
    variables: Arc<BTreeMap<Arc<str>, Variable>>,
    /// What is known of all other variables.
    pub unlisted: Unlisted,
}

impl Environment {
    /// Applies `NAME=value` entries. The last one wins, and one with no `=` unsets the name.
    pub fn extend<'a>(&mut self, entries: impl IntoIterator<Item = &'a String>) {
        for entry in entries {
            match entry.split_once('=') {
                Some((name, value)) => self.export(name, Text::from(value).of_variable(name)),
                None => self.put(entry, Variable::default()),
            }
        }
    }

    /// Sets a variable that child processes inherit.
    pub fn export(&mut self, name: &str, text: Text) {
        self.put(name, Variable::exported(Value::Scalar(text)));
    }

    /// Takes into account a source of variables that cannot be seen. The search paths are taken to stay.
    pub fn allow_any(&mut self) {
        self.unlisted = Unlisted::Unknown;
        self.thaw();
        for (name, variable) in Arc::make_mut(&mut self.variables) {
            if !matches!(&**name, "PATH" | "LD_LIBRARY_PATH") {
                variable.value = Value::Scalar(Text::unknown());
            }
        }
    }

    /// Takes into account that a pod may set any other variable, but for those that locate programs.
    pub(crate) fn allow_settings(&mut self) {
        self.unlisted = Unlisted::Unknown;
        for name in ["HOME", "JAVA", "JAVACMD", "JAVA_BINDIR", "JAVA_CMD", "JAVA_HOME", "JRE_HOME"]
        {
            if self.find(name).is_none() {
                self.put(name, Variable::default());
            }
        }
    }

    /// Takes into account that any variable may have been unset. Those that steer the shell are taken to stay.
    pub(crate) fn allow_unset(&mut self) {
        self.thaw();
        for (name, variable) in Arc::make_mut(&mut self.variables) {
            if variable.value != Value::Unset
                && !matches!(&**name, "PATH" | "IFS" | "PWD" | "LD_LIBRARY_PATH" | "LD_PRELOAD")
            {
                variable.value = Value::ANY;
            }
        }
    }

    /// The same variables, as the base of all processes of a container.
    pub(crate) fn frozen(&self) -> Self {
        let mut all = self.clone();
        all.thaw();
        Self { base: all.variables, variables: Arc::default(), unlisted: self.unlisted }
    }

    /// Moves the base among the variables that can be changed.
    fn thaw(&mut self) {
        for (name, variable) in mem::take(&mut self.base).iter() {
            Arc::make_mut(&mut self.variables)
                .entry(name.clone())
                .or_insert_with(|| variable.clone());
        }
    }

    fn find(&self, name: &str) -> Option<&Variable> {
        self.variables.get(name).or_else(|| self.base.get(name))
    }

    pub(crate) fn put(&mut self, name: &str, variable: Variable) {
        Arc::make_mut(&mut self.variables).insert(name.into(), variable);
    }

    pub(crate) fn variable(&self, name: &str) -> Variable {
        if let Some(variable) = self.find(name) {
            return variable.clone();
        }
        let may_be_set = match self.unlisted {
            Unlisted::Unset => false,
            Unlisted::Services => is_service_link(name),
            Unlisted::Unknown => true,
        };
        Variable {
            value: if may_be_set { Value::ANY } else { Value::Unset },
            ..Variable::default()
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<Text> {
        self.variable(name).value.text()
    }

    /// The value of a variable that is known to have been set, such as `LD_PRELOAD`.
    pub(crate) fn listed(&self, name: &str) -> Option<Text> {
        self.find(name)?.value.text()
    }

    /// What is known of each value.
    pub(crate) fn values(&self) -> impl Iterator<Item = &str> {
        self.base.values().chain(self.variables.values()).filter_map(|variable| {
            match &variable.value {
                Value::Scalar(text) => Some(text.prefix()),
                _ => None,
            }
        })
    }

    /// The name and the known part of each exported variable that was set since [`Self::frozen`].
    pub(crate) fn exported(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables.iter().filter_map(|(name, variable)| match &variable.value {
            Value::Scalar(text) if variable.exported => Some((&**name, text.prefix())),
            _ => None,
        })
    }

    /// Hashes all but the values.
    pub(crate) fn hash_names(&self, state: &mut impl Hasher) {
        for (name, variable) in self.base.iter().chain(self.variables.iter()) {
            (name, variable.exported, mem::discriminant(&variable.value)).hash(state);
        }
        self.unlisted.hash(state);
    }

    /// The cost, in bytes, of copying it or comparing it.
    pub(crate) fn weight(&self) -> usize {
        self.variables
            .iter()
            .map(|(name, variable)| name.len() / 16 + variable.value.weight())
            .sum()
    }

    /// How many variables were set since the container began.
    pub(crate) fn len(&self) -> usize {
        self.variables.len()
    }

    /// What a child process gets.
    pub(crate) fn inherited(&self) -> Self {
        let mut child = BTreeMap::new();
        for (name, variable) in self.variables.iter() {
            if variable.exported && matches!(variable.value, Value::Scalar(_)) {
                child.insert(name.clone(), Variable::exported(variable.value.clone()));
            } else if self.base.contains_key(name) {
                child.insert(name.clone(), Variable::default());
            }
        }
        Self { variables: child.into(), ..self.clone() }
    }

    /// What is known of an environment that is either this one or `other`.
    pub(crate) fn join(&self, other: &Self) -> Self {
        if self.base != other.base {
            let mut both = [self.clone(), other.clone()];
            both.iter_mut().for_each(Self::thaw);
            return both[0].join(&both[1]);
        }
        let mut joined = Self { unlisted: self.unlisted.max(other.unlisted), ..self.clone() };
        if self.variables != other.variables {
            for name in self.variables.keys().chain(other.variables.keys()) {
                let (own, other) = (self.variable(name), other.variable(name));
                if own != other {
                    joined.put(name, own.join(&other));
                }
            }
        }
        joined
    }
}

fn is_service_link(name: &str) -> bool {
    // As in `DB_PORT_5432_TCP_ADDR`.
    let has_number =
        name.split("_PORT_").skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    name.ends_with("_SERVICE_HOST")
        || name.ends_with("_PORT")
        || name.contains("_SERVICE_PORT_")
        || has_number
}
