//! Host names and servers in a node's private network.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    os::fd::AsFd,
    process::Stdio,
};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::Node;

/// All are addresses of the loopback interface. Only `local.test` is in its usual range, as
/// clients trust that range more.
pub const HOSTS: [(&str, &str); 7] = [
    ("registry.test", "192.0.2.1"),
    ("mirror.test", "192.0.2.2"),
    ("storage.test", "192.0.2.3"),
    ("auth.test", "192.0.2.4"),
    ("proxy.test", "192.0.2.5"),
    ("link-local.test", "169.254.7.7"),
    ("local.test", "127.0.0.7"),
];

impl Node {
    /// Makes the names in `HOSTS` resolve in the node's namespaces.
    pub fn add_host_names(&self) {
        let mut script = String::from("echo 127.0.0.1 localhost >/run/node/hosts\n");
        for (name, address) in HOSTS {
            script += &format!("ip address add {address}/32 dev lo\n");
            script += &format!("echo {address} {name} >>/run/node/hosts\n");
        }
        self.sh(&(script + "mount --bind /run/node/hosts /etc/hosts")).success();
    }

    /// Runs `work` on a thread in the node's network. The threads that it starts stay there.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let mut command = self.command("echo ready; read -r _ || true");
        let mut inside = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        BufReader::new(inside.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let network = File::open(format!("/proc/{}/ns/net", inside.id())).unwrap();
        inside.wait().unwrap();
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
                    .unwrap();
                work()
            });
            thread.join().unwrap()
        })
    }
}

/// `name:port` with the name's address in its place. A test's own threads do not see the node's /etc/hosts.
pub fn address_of(host: &str) -> String {
    let (name, port) = host.rsplit_once(':').unwrap();
    let known = HOSTS.iter().find(|(own, _)| *own == name);
    format!("{}:{port}", known.map_or(name, |(_, address)| address))
}
