//! The variables through which Go programs find their proxy and their system's CAs.

use std::collections::BTreeMap;

use reqwest::{NoProxy, Proxy, Url};

use crate::{config::endpoint::authority, repository};

const PROXY_NAMES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

/// It has no `Debug`, as a proxy's URL can hold a password.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, String>);

/// The proxy for one host.
pub struct ChosenProxy {
    pub proxy: Proxy,
    /// Its host and port, for messages.
    pub host: String,
}

impl Environment {
    /// This process's own variables, over those of the daemon that it stands in for.
    pub fn over(mut daemon: BTreeMap<String, String>) -> Self {
        let mut own = BTreeMap::new();
        for (name, value) in std::env::vars_os().filter(|(_, value)| !value.is_empty()) {
            if let (Ok(name), Ok(value)) = (name.into_string(), value.into_string()) {
                own.insert(name, value);
            }
        }
        // The exceptions to one proxy say nothing about another.
        if PROXY_NAMES.iter().any(|name| own.contains_key(*name)) {
            daemon.retain(|name, _| !name.to_ascii_uppercase().ends_with("_PROXY"));
        }
        // The daemon's CAs stay. This process's own are added to them.
        own.retain(|name, _| !(name.starts_with("SSL_CERT_") && daemon.contains_key(name)));
        daemon.append(&mut own);
        Self(daemon)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn either_case(&self, name: &str) -> Option<&str> {
        self.get(name).or_else(|| self.get(&name.to_ascii_lowercase()))
    }

    /// The proxy for `url`. As in Go, loopback addresses have none.
    pub fn proxy_for(&self, url: &Url) -> Result<Option<ChosenProxy>, String> {
        let name = if url.scheme() == "https" { "HTTPS_PROXY" } else { "HTTP_PROXY" };
        let Some(address) = self.either_case(name) else { return Ok(None) };
        let exceptions = self.exceptions(url);
        if repository::is_loopback(&authority(url)) || exceptions.contains(&"*") {
            return Ok(None);
        }
        let address =
            if address.contains("://") { address.into() } else { format!("http://{address}") };
        // The value is not quoted, as it can hold a password.
        let invalid = || format!("{name} is not the URL of an HTTP, HTTPS or SOCKS5 proxy");
        let mut address = Url::parse(&address).map_err(|_| invalid())?;
        match address.scheme() {
            "http" | "https" | "socks5h" => {}
            // Go leaves it to the proxy to look names up.
            "socks5" => address.set_scheme("socks5h").map_err(|()| invalid())?,
            _ => return Err(invalid()),
        }
        let host = authority(&address);
        let proxy = Proxy::all(address).map_err(|_| invalid())?;
        let proxy = proxy.no_proxy(NoProxy::from_string(&exceptions.join(",")));
        Ok(Some(ChosenProxy { proxy, host }))
    }

    /// The entries of `NO_PROXY` that can apply to `url`, without the ports and stars that only Go knows.
    fn exceptions(&self, url: &Url) -> Vec<&str> {
        let mut exceptions = Vec::new();
        for entry in self.either_case("NO_PROXY").unwrap_or_default().split(',').map(str::trim) {
            let bare_ipv6 = entry.matches(':').count() > 1 && !entry.starts_with('[');
            let (host, port) =
                if bare_ipv6 { (entry, None) } else { repository::split_port(entry) };
            // To Go, `.a.test` covers only the names below a.test.
            let is_above = host.trim_start_matches('*').strip_prefix('.') == url.host_str();
            if !is_above && port.is_none_or(|port| port.parse().ok() == url.port_or_known_default())
            {
                let host = host.trim_matches(['[', ']']);
                exceptions.push(host.strip_prefix("*.").unwrap_or(host));
            }
        }
        exceptions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environment(variables: &[(&str, &str)]) -> Environment {
        Environment(
            variables.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect(),
        )
    }

    #[test]
    fn the_proxy_is_chosen_as_in_go() {
        let environment =
            environment(&[("https_proxy", "user:secret@proxy.test:3128"), ("HTTP_PROXY", "")]);
        let proxy = |url: &str| {
            environment.proxy_for(&url.parse().unwrap()).unwrap().map(|chosen| chosen.host)
        };
        assert_eq!(proxy("https://a.test").as_deref(), Some("proxy.test:3128"));
        assert_eq!(proxy("http://a.test"), None);
        assert_eq!(proxy("https://localhost:5000"), None);
        assert_eq!(proxy("https://[::1]"), None);
    }

    #[test]
    fn exceptions_lose_their_ports_and_stars() {
        let list = "*.a.test, b.test:5000,c.test:443,10.0.0.0/8,fd00::/8,[fd01::1]:443";
        let environment = environment(&[("no_proxy", list)]);
        assert_eq!(
            environment.exceptions(&"https://d.test".parse().unwrap()),
            ["a.test", "c.test", "10.0.0.0/8", "fd00::/8", "fd01::1"]
        );
        assert!(!environment.exceptions(&"https://a.test".parse().unwrap()).contains(&"a.test"));
    }

    #[test]
    fn an_invalid_proxy_is_named_and_not_quoted() {
        let environment = environment(&[("HTTPS_PROXY", "socks4://user:secret@proxy.test")]);
        let problem = environment.proxy_for(&"https://a.test".parse().unwrap()).err().unwrap();
        assert_eq!(problem, "HTTPS_PROXY is not the URL of an HTTP, HTTPS or SOCKS5 proxy");
    }
}
