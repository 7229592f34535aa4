//! The service that runs a containerd, and the commands that stop and start it.

use std::path::Path;

use imgverify_engine::{fs::host::Host, report::command::Command};

use super::process::Process;
use crate::containerd::layout::Layout;

const SYSTEM_UNITS: [&str; 4] = [
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Service {
    /// A containerd that was started by hand or in a container, or a store of another machine.
    #[default]
    Unknown,
    /// The first unit runs containerd. The others use it, or would start it again.
    Systemd {
        units: Vec<String>,
        owner: Owner,
    },
    OpenRc(String),
    MicroK8s,
}

/// Whose systemd has the units.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    System,
    /// The user who runs this process.
    Caller,
    User(String),
}

impl Service {
    /// The service of `host` that runs the store at `root`, which is where this process finds it.
    pub(crate) fn find(
        host: &Host,
        layout: &Layout,
        daemon: Option<&Process>,
        root: &Path,
        owner: Owner,
    ) -> Self {
        if layout.is_microk8s() {
            return Self::MicroK8s;
        }
        if owner != Owner::System {
            return Self::Systemd { units: vec![layout.user_unit.into()], owner };
        }
        // The installer of k3s can add a name of the user's choice, as in k3s-edge.
        let is_own = |unit: &String| layout.units.iter().any(|own| unit.starts_with(own));
        let running = daemon.and_then(Process::unit).filter(is_own);
        let enabled = || enabled_units(host).into_iter().find(is_own);
        let unit = running.or_else(enabled).unwrap_or_else(|| installed_unit(host, layout, root));
        if !has_unit(host, &format!("{unit}.service")) && has_openrc_script(host, &unit) {
            return Self::OpenRc(unit);
        }

        let mut units = vec![unit];
        if units[0] == "containerd" && has_unit(host, "docker.service") {
            units.push("docker".into());
        }
        if units.iter().any(|unit| unit == "docker") && has_unit(host, "docker.socket") {
            units.push("docker.socket".into());
        }
        Self::Systemd { units, owner }
    }

    /// The step that stops containerd: a command, where the service is known.
    pub fn stop(&self) -> String {
        let unknown = "stop the containerd that uses this store, if one runs";
        self.command("stop").map_or(unknown.into(), |command| command.to_string())
    }

    /// The step that starts it again.
    pub fn start(&self) -> String {
        let unknown = "start the containerd that uses this store";
        self.command("start").map_or(unknown.into(), |command| command.to_string())
    }

    /// The step that restarts it with the settings that its files now have.
    pub(crate) fn restart(&self) -> String {
        let command = match self {
            Self::Unknown => None,
            Self::Systemd { owner, .. } => {
                let reload = owner.systemctl().literal("daemon-reload");
                self.command("restart").map(|restart| reload.and(restart))
            }
            Self::OpenRc(_) => self.command("restart"),
            Self::MicroK8s => Some(Command::new("microk8s stop && microk8s start")),
        };
        command.map_or("restart containerd".into(), |command| command.to_string())
    }

    /// The service whose umask containerd inherits.
    pub(crate) fn unit(&self) -> &str {
        match self {
            Self::Unknown => "containerd",
            Self::Systemd { units, .. } => &units[0],
            Self::OpenRc(name) => name,
            Self::MicroK8s => "snap.microk8s.daemon-containerd",
        }
    }

    fn command(&self, verb: &'static str) -> Option<Command> {
        Some(match self {
            Self::Unknown => return None,
            Self::Systemd { units, owner } => owner.systemctl().literal(verb).args(units),
            Self::OpenRc(name) => Command::new("rc-service").arg(name).literal(verb),
            Self::MicroK8s => Command::new("microk8s").literal(verb),
        })
    }
}

impl Owner {
    /// The user of `host` with this id.
    pub(crate) fn user(host: &Host, uid: u32) -> Self {
        let uid = uid.to_string();
        for line in host.read("/etc/passwd").unwrap_or_default().lines() {
            if let [name, _, id, ..] = line.split(':').collect::<Vec<_>>()[..]
                && id == uid
            {
                return Self::User(name.into());
            }
        }
        Self::User(uid)
    }

    fn systemctl(&self) -> Command {
        match self {
            Self::System => Command::new("systemctl"),
            Self::Caller => Command::new("systemctl --user"),
            Self::User(name) => Command::new("systemctl --user -M").arg(format!("{name}@")),
        }
    }
}

fn has_unit(host: &Host, file: &str) -> bool {
    SYSTEM_UNITS.iter().any(|folder| host.find(format!("{folder}/{file}")).is_some())
}

fn has_openrc_script(host: &Host, name: &str) -> bool {
    host.read(format!("/etc/init.d/{name}")).is_some_and(|script| script.contains("openrc-run"))
}

/// The services that systemd starts at boot.
fn enabled_units(host: &Host) -> Vec<String> {
    let links = host.list("/etc/systemd/system/multi-user.target.wants");
    let name = |link: &Path| Some(link.file_name()?.to_str()?.strip_suffix(".service")?.to_owned());
    links.iter().filter_map(|link| name(link)).collect()
}

/// The one unit of `layout` that is installed. rke2 installs both, and then the data tells.
fn installed_unit(host: &Host, layout: &Layout, root: &Path) -> String {
    let mut installed = layout.units.to_vec();
    installed
        .retain(|unit| has_unit(host, &format!("{unit}.service")) || has_openrc_script(host, unit));
    match (&installed[..], layout.units) {
        ([only], _) => only.to_string(),
        (_, [_, agent]) if layout.is_agent(root) => agent.to_string(),
        _ => layout.units[0].into(),
    }
}
