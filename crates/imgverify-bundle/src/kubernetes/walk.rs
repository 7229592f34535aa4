//! Walks the objects of one file, and collects each use of an image.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use imgverify_engine::{oci::name, report::Container};
use serde_json::Value;

use super::{
    Gap,
    kinds::{self, Role},
    objects, placement,
    pod::PodContainer,
    pull::ForcedPull,
    references::{self, Hint, Joined, Named, Otherwise, Parts, Shared, settings},
    template, upgrade,
    value::CONTAINER_LISTS,
    yaml::{self, Content, Node},
};

/// How deep documents may lie in strings: a pod in a ConfigMap in a chart's values.
const MOST_EMBEDDINGS: u8 = 3;

/// An image that is named elsewhere than in the `image` of a pod's container.
#[derive(Clone)]
pub struct ImageUse {
    pub subject: Container,
    pub image: Named,
    pub otherwise: Option<Otherwise>,
    /// Whether a pod fails without it: an image volume, or an upgrade. Any other use may never happen.
    pub is_needed: bool,
    pub forced_pull: Option<ForcedPull>,
    /// The scheduling fields of the pod spec or custom resource that names it.
    pub placement: Arc<Value>,
}

/// What the files hold.
#[derive(Clone, Default)]
pub struct Contents {
    pub containers: Vec<PodContainer>,
    pub other_uses: Vec<ImageUse>,
    /// The ConfigMaps and Secrets.
    pub objects: Vec<Value>,
    /// What could not be looked into.
    pub gaps: Vec<Gap>,
    /// As `FILE:LINE`, each repeated key that drops a setting and no image.
    pub repeated_keys: Vec<String>,
    /// The objects that only `helm test` creates.
    pub helm_tests: u64,
}

pub struct ObjectWalk<'a> {
    file: &'a str,
    lines: Vec<&'a str>,
    found: &'a mut Contents,
    /// How many pod specs have been found.
    pods: usize,
}

/// What lies around a value.
#[derive(Clone)]
struct Scope {
    /// The object, and the container if the value is in one.
    subject: Arc<Container>,
    role: Role,
    placement: Arc<Value>,
    /// The container's variables that have a literal value.
    variables: Arc<HashMap<String, String>>,
    /// The registry of the images that name none.
    shared: Option<Arc<Shared>>,
    /// How many strings the value lies in.
    embeddings: u8,
}

impl<'a> ObjectWalk<'a> {
    pub fn new(file: &'a str, text: &'a str, found: &'a mut Contents) -> Self {
        Self { file, lines: text.lines().collect(), found, pods: 0 }
    }

    pub fn document(&mut self, document: &Node) {
        // Outside an object, as in a chart's values.yaml, only pod templates count.
        let scope = Scope {
            subject: Arc::default(),
            role: Role::PodsOnly,
            placement: Arc::default(),
            variables: Arc::default(),
            shared: None,
            embeddings: 0,
        };
        if let Content::List(objects) = &document.content {
            for object in objects {
                self.document(object);
            }
        } else if kinds::is_kustomization(self.file, document) {
            if kinds::changes_images(document) {
                self.found.gaps.push(Gap::Kustomization(self.file.into(), document.line));
            }
        } else if document.get("kind").as_str().is_some() {
            self.object(document, &scope);
        } else {
            self.value(document, Hint::Nothing, &scope);
        }
    }

    fn object(&mut self, object: &Node, outer: &Scope) {
        let mut scope = Scope { role: kinds::role(object), ..outer.clone() };
        if scope.embeddings == 0 {
            scope.subject = Arc::new(subject_of(object));
            if objects::KINDS.iter().any(|kind| object.get("kind").as_str() == Some(kind)) {
                self.found.objects.push(object.to_value());
            }
        }
        if kinds::is_helm_test(object) {
            self.found.helm_tests += 1;
            return;
        }
        match scope.role {
            Role::Ignored => return,
            Role::Installer => {
                self.found.gaps.push(Gap::Installer(self.subject(&scope, object.get("kind").line)));
            }
            Role::Other if kinds::is_upgrade_plan(object) => {
                return self.upgrade_plan(object.get("spec"), &scope);
            }
            Role::Workload | Role::Other | Role::PodsOnly => {}
        }
        // The status tells what ran before.
        let pods_before = self.pods;
        self.map(object, Hint::Nothing, &scope, &["status"]);

        // A slip in the indentation is still YAML. Inside another object, it would be a patch.
        let stands_alone = outer.subject.kind.as_ref().is_none_or(|kind| kind.ends_with("List"));
        if scope.role == Role::Workload && stands_alone && self.pods == pods_before {
            let subject = self.subject(&scope, object.get("kind").line);
            self.found.gaps.push(Gap::NoPodTemplate(subject));
        }
    }

    fn value(&mut self, node: &Node, hint: Hint, scope: &Scope) {
        match &node.content {
            Content::Map(_) if kinds::is_object(node) => self.object(node, scope),
            Content::Map(_) => self.map(node, hint, scope, &[]),
            Content::List(items) => self.list(items, hint, scope),
            Content::Scalar(Value::String(text)) if scope.role != Role::PodsOnly => {
                // A list called `containers` can also hold their names.
                let hint = if hint == Hint::Container { Hint::Nothing } else { hint };
                self.string(text, node.line, hint, scope);
            }
            Content::Scalar(_) => {}
        }
    }

    fn list(&mut self, items: &[Node], hint: Hint, outer: &Scope) {
        let parts = Parts::of(settings::in_list(items, &outer.variables), hint);
        let scope = &outer.sharing(parts.shared_by_all());
        let mut joined = HashSet::new();
        if scope.role != Role::PodsOnly && hint != Hint::Excluded {
            for image in parts.join(scope.shared.as_deref()) {
                joined.extend(image.positions.iter().copied());
                self.reference(image, None, scope);
            }
        }
        let mut flag = None;
        for (position, item) in items.iter().enumerate() {
            if !joined.contains(&position) {
                self.value(item, flag.unwrap_or(hint), scope);
            }
            flag = item.as_str().and_then(Hint::of_flag_or_key);
        }
    }

    /// Searches the fields of `map`, other than those that are `done`.
    fn map(&mut self, map: &Node, hint: Hint, outer: &Scope, done: &[&str]) {
        let scope = &outer.inside(map, hint);
        let mut done = done.to_vec();
        if scope.embeddings == 0 && self.pod(map, scope) {
            done.extend(CONTAINER_LISTS);
            done.push("volumes");
        }
        let mut joined = HashSet::new();
        if scope.role != Role::PodsOnly {
            joined = self.own_images(map, hint, scope, &mut done);
        }
        let name = map.get("name").as_str();
        for (position, field) in map.fields().iter().enumerate() {
            if done.contains(&&*field.key) || joined.contains(&position) {
                continue;
            }
            match (&*field.key, name) {
                ("metadata", _) => self.annotations(field.value.get("annotations"), scope),
                ("value", Some(name)) => self.value(&field.value, Hint::of(name), scope),
                (key, _) => self.value(&field.value, hint.for_field(key, &field.value), scope),
            }
        }
    }

    /// Adds the containers and image volumes of `pod`. Returns whether it is a pod spec.
    fn pod(&mut self, pod: &Node, scope: &Scope) -> bool {
        let containers: Vec<_> =
            CONTAINER_LISTS.iter().flat_map(|list| pod.get(list).items()).collect();
        let is_complete = scope.role == Role::Workload;
        // A custom resource may hold a patch with no image, and a policy holds patterns.
        let counts = |container: &Node| {
            let image = container.get("image").scalar();
            is_complete || image.is_some_and(|image| !image.contains(['*', '?', '|']))
        };
        if !containers.iter().any(|container| counts(container)) {
            return false;
        }
        self.pods += 1;
        let spec = Arc::new(pod.to_value());
        for container in containers {
            let scope = scope.named(container);
            if counts(container) {
                self.container(container, &spec, &scope);
                self.map(container, Hint::Nothing, &scope, &["image"]);
            } else {
                self.map(container, Hint::Nothing, &scope, &[]);
            }
        }
        for volume in pod.get("volumes").items() {
            let scope = scope.named(volume);
            self.volume(volume.get("image"), &scope);
            self.map(volume, Hint::Nothing, &scope, &["image"]);
        }
        true
    }

    fn container(&mut self, container: &Node, pod: &Arc<Value>, scope: &Scope) {
        let image = container.get("image");
        let subject = self.subject(scope, image.line.max(container.line));
        let text = image.scalar().unwrap_or_default();
        // Istio's injector replaces the image "auto".
        let is_injected = text == "auto" && subject.name.as_deref() == Some("istio-proxy");
        if template::has_placeholder(&text) || is_injected {
            self.found.gaps.push(Gap::Placeholder(subject));
            return;
        }
        let is_complete = scope.role == Role::Workload;
        let spec = container.to_value();
        self.found.containers.push(PodContainer::new(subject, pod.clone(), &spec, is_complete));
    }

    fn volume(&mut self, source: &Node, scope: &Scope) {
        let reference = source.get("reference");
        let Some(text) = reference.scalar() else { return };
        let subject = self.subject(scope, reference.line);
        if template::has_placeholder(&text) {
            self.found.gaps.push(Gap::Placeholder(subject));
            return;
        }
        self.found.other_uses.push(ImageUse {
            subject,
            image: Named::Exact(name::normalise(&text)),
            otherwise: None,
            is_needed: true,
            forced_pull: ForcedPull::of(&text, "pullPolicy", source.get("pullPolicy").as_str()),
            placement: scope.placement.clone(),
        });
    }

    fn upgrade_plan(&mut self, spec: &Node, outer: &Scope) {
        let scope = &Scope { placement: Arc::new(upgrade::placement(spec)), ..outer.clone() };
        for container in upgrade::CONTAINERS.map(|key| spec.get(key)) {
            self.map(container, Hint::Nothing, scope, &["image"]);
            let written = container.get("image");
            let Some(text) = written.scalar() else { continue };
            let subject = self.subject(scope, written.line);
            let Some(image) = upgrade::image(spec, &text) else {
                self.found.gaps.push(Gap::Placeholder(subject));
                continue;
            };
            if matches!(image, Named::AnyTag(_)) {
                self.found.gaps.push(Gap::Channel(subject.clone()));
            }
            self.found.other_uses.push(ImageUse {
                subject,
                image,
                otherwise: None,
                // A Plan in a ConfigMap may never be applied.
                is_needed: scope.embeddings == 0,
                forced_pull: None,
                placement: scope.placement.clone(),
            });
        }
    }

    /// Adds the images that the fields of `map` name together, and returns their positions.
    fn own_images(
        &mut self,
        map: &Node,
        hint: Hint,
        scope: &Scope,
        done: &mut Vec<&str>,
    ) -> HashSet<usize> {
        // An operator has its own default, so only a policy that is written counts.
        let forced_pull = |image: &Named| {
            ["imagePullPolicy", "pullPolicy"].into_iter().find_map(|field| {
                ForcedPull::of(image.as_str(), field, Some(map.get(field).as_str()?))
            })
        };
        let written = map.get("image");
        let is_whole = ["tag", "version"].iter().all(|key| map.get(key).is_null());
        if hint == Hint::Container
            && is_whole
            && let Some(image) = written.as_str().and_then(|text| references::in_value(hint, text))
        {
            let forced = forced_pull(&image);
            self.reference(Joined::whole(image, written.line), forced, scope);
            done.push("image");
        }
        let mut positions = HashSet::new();
        for image in Parts::of(settings::in_map(map, done), hint).join(scope.shared.as_deref()) {
            let forced = if image.owns_map { forced_pull(&image.image) } else { None };
            positions.extend(&image.positions);
            self.reference(image, forced, scope);
        }
        positions
    }

    /// Sidecar injectors take an image from an annotation. Others keep old specs there.
    fn annotations(&mut self, annotations: &Node, scope: &Scope) {
        for field in annotations.fields() {
            if Hint::of(&field.key) == Hint::Image
                && let Some(text) = field.value.as_str()
                && let Some(image @ Named::Exact(_)) = references::in_value(Hint::Image, text)
            {
                self.reference(Joined::whole(image, field.line), None, scope);
            }
        }
    }

    fn string(&mut self, text: &str, line: u64, hint: Hint, scope: &Scope) {
        if hint == Hint::Excluded {
            return;
        }
        let line_of = self.numbering(text, line);
        if scope.embeddings < MOST_EMBEDDINGS
            && let Some(documents) = embedded_documents(text)
        {
            let scope = Scope { embeddings: scope.embeddings + 1, ..scope.clone() };
            for mut document in documents {
                document.renumber(&|inner| line_of(inner.saturating_sub(1)));
                self.value(&document, Hint::Nothing, &scope);
            }
            return;
        }

        let text = template::expand(text.trim(), &scope.variables);
        if scope.embeddings == 0 && references::is_placeholder_for_image(hint, &text) {
            self.found.gaps.push(Gap::Placeholder(self.subject(scope, line)));
        } else if text.contains(|c: char| c.is_whitespace() || c == ',') {
            for image in references::in_text(hint, &text, scope.shared.as_deref()) {
                self.reference(Joined { line: line_of(image.line), ..image }, None, scope);
            }
        } else if let Some(image) = references::in_word(hint, &text) {
            let mut whole = Joined::whole(image, line);
            if let Some(placed) = scope.shared.as_ref().and_then(|shared| shared.place(&text)) {
                whole.otherwise = Some(Otherwise::As(whole.image));
                whole.image = placed;
            }
            self.reference(whole, None, scope);
        }
    }

    /// Maps the lines of a string, counted from 0, to those of the file. In a quoted or folded
    /// string they differ, and then all get the line that it starts on.
    fn numbering(&self, text: &str, start: u64) -> impl Fn(u64) -> u64 + use<> {
        let mut is_literal = false;
        if let Some((offset, last)) = text.trim_end().lines().enumerate().last() {
            let in_file = self.lines.get((start as usize + offset).wrapping_sub(1));
            is_literal = in_file.is_some_and(|line| line.trim() == last.trim());
        }
        move |offset| if is_literal { start + offset } else { start }
    }

    fn reference(&mut self, found: Joined, forced_pull: Option<ForcedPull>, scope: &Scope) {
        self.found.other_uses.push(ImageUse {
            subject: self.subject(scope, found.line),
            image: found.image,
            otherwise: found.otherwise,
            is_needed: false,
            forced_pull,
            placement: scope.placement.clone(),
        });
    }

    fn subject(&self, scope: &Scope, line: u64) -> Container {
        let mut subject = Container::clone(&scope.subject);
        subject.file = Some(self.file.into());
        subject.line = Some(line);
        subject
    }
}

impl Scope {
    /// The scope of the fields of `map`.
    fn inside(&self, map: &Node, hint: Hint) -> Self {
        let mut scope = self.sharing(Shared::in_map(map, hint));
        if placement::FIELDS.iter().any(|key| map.get(key).is_map()) {
            let fields = placement::FIELDS.iter().map(|key| (*key, map.get(key).to_value()));
            scope.placement = Arc::new(fields.collect());
        }
        // A part that is switched off pulls nothing.
        if map.get("enabled").scalar().as_deref() == Some("false") {
            scope.role = Role::PodsOnly;
        }
        let variables = map.get("env").items();
        if !variables.is_empty() {
            let literal = |each: &Node| each.get("name").scalar().zip(each.get("value").scalar());
            scope.variables = Arc::new(variables.iter().filter_map(literal).collect());
            let parts = Parts::of(settings::in_list(variables, &scope.variables), Hint::Nothing);
            scope = scope.sharing(parts.shared_by_all());
        }
        scope
    }

    fn sharing(&self, shared: Option<Shared>) -> Self {
        Self { shared: shared.map(Arc::new).or(self.shared.clone()), ..self.clone() }
    }

    /// The scope of a container or a volume.
    fn named(&self, part: &Node) -> Self {
        let mut subject = Container::clone(&self.subject);
        subject.name = name_in(part.get("name"));
        Self { subject: Arc::new(subject), ..self.clone() }
    }
}

fn subject_of(object: &Node) -> Container {
    let metadata = object.get("metadata");
    let mut subject = Container::default();
    subject.kind = name_in(object.get("kind"));
    subject.pod = name_in(metadata.get("name")).or_else(|| name_in(metadata.get("generateName")));
    subject.namespace = name_in(metadata.get("namespace"));
    subject
}

/// Each use of an image has a copy of the name, so it is cut at the longest that Kubernetes allows.
fn name_in(node: &Node) -> Option<String> {
    Some(node.scalar()?.chars().take(253).collect())
}

/// The YAML or JSON in a string.
fn embedded_documents(text: &str) -> Option<Vec<Node>> {
    if !text.contains(':') || !(text.contains('\n') || text.starts_with(['{', '['])) {
        return None;
    }
    let documents = yaml::parse(text).ok()?;
    // A script can be valid YAML by chance, with whole commands for keys.
    let is_data = |document: &Node| {
        let has_plain_keys = document.fields().iter().all(|field| !field.key.contains(' '));
        has_plain_keys && !matches!(document.content, Content::Scalar(_))
    };
    documents.iter().all(is_data).then_some(documents)
}
