//! The `imgverify` commands that a user is told to run. They name the node as this run did.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use imgverify_engine::report::command::Command;

use crate::{containerd::discover::Target, settings::Settings};

#[derive(Clone, Debug, Default)]
pub struct Invocation {
    /// The option that names the node, unless discovery chooses this one by itself.
    target: Option<(&'static str, PathBuf)>,
    /// The options that say where its folders are.
    folders: Vec<OsString>,
    /// The options that say how to read the node, and where its layers are.
    options: Vec<OsString>,
    /// The options that say what a repair may change.
    reach: Vec<OsString>,
}

impl Invocation {
    pub fn of(settings: &Settings) -> Self {
        let location = &settings.location;
        let mut folders: Vec<OsString> = Vec::new();
        for (name, path) in [
            ("--host-root", &location.host_root),
            ("--snapshotter-root", &settings.snapshotter.root),
        ] {
            if let Some(path) = path {
                folders.extend([name.into(), absolute(path).into()]);
            }
        }
        let mut options = folders.clone();
        if let Some(path) = &settings.quarantine {
            options.extend(["--quarantine".into(), absolute(path).into()]);
        }
        if let Some(name) = &settings.snapshotter.name {
            options.extend(["--snapshotter".into(), name.into()]);
        }
        for name in &settings.namespaces {
            options.extend(["--namespace".into(), name.into()]);
        }
        if settings.mount_views {
            options.push("--mount-views".into());
        }
        options.extend(settings.repeat_in_fixes.iter().cloned());

        let mut reach: Vec<OsString> = settings.images.iter().map(OsString::from).collect();
        for pod in &settings.pods {
            reach.extend(["--pod".into(), pod.into()]);
        }
        if settings.force {
            reach.push("--force".into());
        }
        if settings.reclaim {
            reach.push("--reclaim".into());
        }
        let target = match &location.target {
            _ if location.is_default => None,
            Target::Socket(address) => Some(("--address", absolute(address))),
            Target::Root(root) => Some(("--root", absolute(root))),
        };
        Self { target, folders, options, reach }
    }

    /// For the same node once its daemon is stopped. `root` is its store.
    pub fn stopped(&self, root: &Path) -> Self {
        Self { target: Some(("--root", absolute(root))), ..self.clone() }
    }

    /// Prints the plan for the whole node.
    pub fn plan(&self) -> Command {
        self.on_node("imgverify repair").args(&self.options)
    }

    /// Prints what can be freed.
    pub(crate) fn reclaim(&self) -> Command {
        self.on_node("imgverify repair").args(&self.folders).literal("--reclaim")
    }

    /// Exports the images of one namespace.
    pub fn export(&self, namespace: &str) -> Command {
        self.on_node("imgverify export").args(&self.folders).literal("--namespace").arg(namespace)
    }

    fn on_node(&self, program: &'static str) -> Command {
        match &self.target {
            Some((option, path)) => Command::new(program).literal(option).path(path),
            None => Command::new(program),
        }
    }

    /// Repairs what this run has looked at, and no more.
    pub fn apply(&self) -> Command {
        self.plan().args(&self.reach).literal("--apply")
    }

    /// Without the placeholder that stands for a pipe of this run.
    fn without_pipe(&self) -> Self {
        let mut lasting = self.clone();
        if let Some(at) = self.options.windows(2).position(|pair| pair == ["--against", "ARCHIVE"])
        {
            lasting.options.drain(at..at + 2);
        }
        lasting
    }

    /// Repairs with `images` from another node.
    pub fn with_peer(&self, images: &[String]) -> Command {
        let export = Command::new("ssh peer imgverify export").args(images);
        export.pipe(self.without_pipe().apply().literal("--against -"))
    }

    /// The ways to run `repair` with bytes that the node lacks.
    pub fn with_source(&self, repair: fn(&Self) -> Command) -> String {
        let repair = repair(&self.without_pipe());
        let against = repair.clone().literal("--against ARCHIVE");
        let against = format!("{against}, with the archive that the image came from");
        if self.options.iter().any(|word| word == "--fetch") {
            return against;
        }
        format!("{against}; or, if this node can pull it: {}", repair.literal("--fetch"))
    }
}

/// A command may be pasted in another folder.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or(path.into())
}
