//! The files of containerd and of its distributions that could not be decoded.

use imgverify_engine::{Code, Severity, fs::host::Unread, report::Draft};

use crate::{
    containerd::{ctr::docker::NAMESPACE, discover, docker},
    evidence::context::Context,
    host::{data_dirs, process},
};

pub(crate) fn unread(context: &Context<'_>) -> Vec<Draft> {
    let mut findings = unread_config(context);
    let Context { containerd, inventory, .. } = *context;
    if inventory.scope.namespaces.contains(NAMESPACE)
        && let Some(root) = containerd.docker_root()
    {
        for file in docker::unread_containers(&root) {
            let message =
                format!("a container was not checked: {} cannot be decoded", file.display());
            let draft = Draft::new(Code::Unverified, message).location(file.display());
            findings.push(draft.symptom("failed to load container").fix(
                "restore the file from a backup; the container's own files are still in its snapshot",
            ));
        }
    }
    findings
}

fn unread_config(context: &Context<'_>) -> Vec<Draft> {
    let Context { containerd, inventory, .. } = *context;
    let mut own = containerd.config.unread.clone();
    // On a mounted disk, most imports are out of reach.
    if containerd.sees_host() {
        own.extend(containerd.config.absent.iter().cloned());
    }
    let mut findings = Vec::new();
    for file in &own {
        let draft = word(file, "containerd's config was not read in full");
        findings.push(draft.symptom("containerd does not start with a config that it cannot load"));
    }
    if !containerd.location.discovered {
        return findings;
    }

    // It is only a note where no store that the file names would have been chosen.
    let is_running = inventory.runtime.is_running;
    let of_kubernetes = containerd.layout.is_some_and(|layout| layout.kubernetes);
    for (files, is_harmless) in [
        (
            data_dirs::unread_of_kubernetes(&containerd.host),
            is_running && inventory.runtime.runs_kubernetes,
        ),
        (discover::unread_settings(&containerd.host), is_running || of_kubernetes),
    ] {
        for file in files {
            let is_same = |known: &Unread| {
                known.path == file.path || process::same_file(&known.path, &file.path)
            };
            if !own.iter().any(is_same) {
                let draft = word(&file, "a file that may name another store was not read");
                findings.push(if is_harmless { draft.severity(Severity::Note) } else { draft });
            }
        }
    }
    findings
}

fn word(file: &Unread, what: &str) -> Draft {
    Draft::new(Code::Unverified, format!("{what}: {}", file.path.display()))
        .cause(&file.why)
        .location(file.path.display())
        .fix("mend the file before the next restart; until then, name the store with --root or --address")
}
