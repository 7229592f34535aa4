//! How a finding is made.

use std::sync::Arc;

use crate::{
    Code, Digest, Severity,
    report::{Container, Finding, ImagePath, Origin, repair::Advice},
};

/// A [`Finding`] as a `findings.rs` words it. Only the collector can read one, so no rule can
/// depend on its code or its text.
#[derive(Clone, Debug)]
#[must_use]
pub struct Draft(pub(super) Finding);

macro_rules! text_setters {
    ($($field:ident),*) => {$(
        #[doc = concat!("Sets [`Finding::", stringify!($field), "`].")]
        pub fn $field(mut self, text: impl ToString) -> Self {
            self.0.$field = Some(text.to_string());
            self
        }
    )*};
}

impl Draft {
    /// A finding with the usual severity and origin of `code`.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self(Finding {
            code,
            severity: code.explain().severity,
            origin: code.usual_origin(),
            message: message.into(),
            cause: None,
            images: Vec::new(),
            containers: Vec::new(),
            layer: None,
            blob: None,
            path: None,
            location: None,
            line: None,
            way: Vec::new(),
            expected: None,
            found: None,
            symptom: None,
            fix: None,
            omitted: None,
        })
    }

    text_setters!(cause, location, expected, found, symptom, fix);

    /// Sets `value` through `set`, if there is one.
    pub fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }

    /// Sets the steps from the command to the point of failure.
    pub fn way(mut self, steps: Vec<String>) -> Self {
        self.0.way = steps;
        self
    }

    /// Sets the line in the location.
    pub fn line(mut self, line: u64) -> Self {
        self.0.line = Some(line);
        self
    }

    /// Sets the severity.
    pub fn severity(mut self, severity: Severity) -> Self {
        self.0.severity = severity;
        self
    }

    /// Says who is at fault, or that it is not known.
    pub fn origin(mut self, origin: impl Into<Option<Origin>>) -> Self {
        self.0.origin = origin.into();
        self
    }

    /// Adds affected images.
    pub fn images(mut self, ids: impl IntoIterator<Item = Digest>) -> Self {
        self.0.images.extend(ids);
        self
    }

    /// Adds affected containers.
    pub fn containers(mut self, containers: impl IntoIterator<Item = Container>) -> Self {
        self.0.containers.extend(containers.into_iter().map(Arc::new));
        self
    }

    /// Names the layer by its diff ID.
    pub fn layer(mut self, diff_id: Digest) -> Self {
        self.0.layer = Some(diff_id);
        self
    }

    /// Names the blob.
    pub fn blob(mut self, digest: Digest) -> Self {
        self.0.blob = Some(digest);
        self
    }

    /// Names the rooted path in the image.
    pub fn path(mut self, rooted: &[u8]) -> Self {
        self.0.path = Some(ImagePath::new(rooted));
        self
    }

    /// The code of an error, and the form in which a repair lists what it leaves to the user.
    pub fn into_advice(self) -> Option<(Code, Advice)> {
        let Finding { code, severity: Severity::Error, message, cause, fix, .. } = self.0 else {
            return None;
        };
        let problem = match cause {
            Some(cause) => format!("{message} ({cause})"),
            None => message,
        };
        Some((code, Advice::new(problem, Vec::from_iter(fix))))
    }
}
