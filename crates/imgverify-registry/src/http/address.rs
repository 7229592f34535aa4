//! Keeps a registry from steering requests to this machine's own services, or to a cloud's metadata.

use std::net::{IpAddr, SocketAddr};

use reqwest::Url;

use crate::{config::endpoint::authority, failure::Reason};

fn is_own_machine(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified()
}

fn is_link_local(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Empty for a name that does not resolve here, which a proxy may still know.
fn addresses_of(url: &Url) -> Vec<SocketAddr> {
    url.socket_addrs(|| None).unwrap_or_default()
}

/// The addresses of `target`, to which `registry` has pointed. Only a registry on this machine may
/// point to this machine. The connection must use them, as a second lookup could give others.
pub fn checked(registry: &Url, target: &Url) -> Result<Vec<SocketAddr>, Reason> {
    let addresses = addresses_of(target);
    if registry.host() == target.host() {
        return Ok(addresses);
    }
    let on_own_machine = |all: &[SocketAddr]| all.iter().any(|each| is_own_machine(each.ip()));
    let link_local = addresses.iter().any(|address| is_link_local(address.ip()));
    if link_local || (on_own_machine(&addresses) && !on_own_machine(&addresses_of(registry))) {
        return Err(Reason::ForbiddenAddress(authority(target)));
    }
    Ok(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_local_address_is_refused() {
        let allowed = |registry: &str, target: &str| {
            let url = |host: &str| Url::parse(&format!("http://{host}")).unwrap();
            checked(&url(registry), &url(target)).is_ok()
        };
        for target in ["127.0.0.2", "0.0.0.0", "2130706433", "[::1]", "[::ffff:127.0.0.1]"] {
            assert!(!allowed("192.0.2.1", target), "{target}");
            assert!(allowed("127.0.0.9", target), "{target}");
        }
        for target in ["169.254.7.7", "[fe80::7]", "[::ffff:169.254.7.7]"] {
            assert!(!allowed("192.0.2.1", target), "{target}");
            assert!(!allowed("127.0.0.9", target), "{target}");
        }
        assert!(allowed("192.0.2.1", "192.0.2.2:9000"));
    }
}
