//! Which commands look like a server that stays in the foreground. Nothing after one need ever run.

use super::file_name;
use crate::workload::text::Text;

const SERVERS: &str = "apache2 caddy crond daphne dockerd envoy gunicorn haproxy httpd hypercorn lighttpd mariadbd \
    memcached mongod mysqld nginx php-fpm postgres puma runsvdir s6-svscan sshd supervisord traefik uvicorn uwsgi";
/// Words in a name or an argument.
const OF_A_SERVER: &str =
    "daemon foreground dforeground listen nodaemon runserver serve server worker";
/// Words with which a program goes to the background, or does one job.
const OF_A_JOB: &str = "bootstrap check configtest daemonize fork init initialize install migrate prepare setup test version wait";
const SYSTEM_FOLDERS: [&str; 4] = ["/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/"];

/// `real` is the resolved path of the program.
pub(super) fn looks_like_one(real: &[u8], arguments: &[Text]) -> bool {
    let has_word = |list: &str| {
        arguments.iter().any(|argument| {
            let mut words = file_name(argument.prefix()).split(|c: char| !c.is_ascii_alphabetic());
            words.any(|word| list.split(' ').any(|known| known.eq_ignore_ascii_case(word)))
        })
    };
    let name =
        file_name(arguments[0].prefix()).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_the_images_own =
        !SYSTEM_FOLDERS.iter().any(|folder| real.starts_with(folder.as_bytes()));
    let only_tests =
        arguments.iter().any(|argument| ["-t", "-v", "-V"].contains(&argument.prefix()));
    !only_tests
        && !has_word(OF_A_JOB)
        && (SERVERS.split(' ').any(|server| server == name)
            || has_word(OF_A_SERVER)
            || (is_the_images_own && arguments.len() == 1))
}
