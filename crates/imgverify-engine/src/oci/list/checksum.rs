//! Checksum lists, as the programs of Unix and Windows write them.

use crate::{Digest, oci::name::image_id};

/// Reads a list line by line. Windows programs spread one checksum over several lines.
#[derive(Default)]
pub(crate) struct Reader {
    /// Each file's path, which is empty if the list does not give it, and its checksum.
    pub(crate) entries: Vec<(String, Digest)>,
    /// The file that certutil has named for the hash on the next line.
    announced: String,
    /// Whether the last line was the `Path` of Format-List, which goes on in the next if it is long.
    in_path: bool,
}

impl Reader {
    /// Takes a line with no space at its ends. `None` if it is not understood.
    pub(crate) fn line(&mut self, line: &str) -> Option<()> {
        let was_in_path = std::mem::take(&mut self.in_path);
        let field =
            |name: &str| Some(line.strip_prefix(name)?.trim_start().strip_prefix(':')?.trim());
        if let Some((name, digest)) = checksum_line(line) {
            let announced = std::mem::take(&mut self.announced);
            self.entries.push((if name.is_empty() { announced } else { name }, digest));
        } else if let Some(hex) = field("Hash") {
            self.entries.push((String::new(), image_id(hex)?));
        } else if let Some(rest) = field("Path") {
            self.entries.last_mut()?.0 = path(rest);
            self.in_path = true;
        } else if line.contains("SHA256") && line.ends_with(':') {
            // certutil. In other languages than English, its hash counts as a bare one.
            let name = line.trim_end_matches(':').strip_prefix("SHA256 hash of ").unwrap_or("");
            self.announced = path(name.strip_prefix("file ").unwrap_or(name));
        } else if field("Algorithm") == Some("SHA256") || is_decoration(line) {
        } else if was_in_path && field("Algorithm").is_none() {
            self.entries.last_mut()?.0 += &path(line);
            self.in_path = true;
        } else {
            return None;
        }
        Some(())
    }
}

/// The heading of Get-FileHash's table or CSV, the dashes below it, and certutil's last line.
fn is_decoration(line: &str) -> bool {
    let mut words = line.split([' ', '\t', ',', ';', '"']).filter(|word| !word.is_empty());
    let is_heading = words.all(|word| {
        ["Algorithm", "Hash", "Path"].contains(&word) || word.bytes().all(|byte| byte == b'-')
    });
    is_heading || (line.starts_with("CertUtil: ") && !line.contains("0x"))
}

/// The path and the checksum of a line that holds one.
pub fn checksum_line(line: &str) -> Option<(String, Digest)> {
    // Get-FileHash through Export-Csv.
    if let Some(rest) = line.strip_prefix("\"SHA256\"") {
        let mut fields = rest.split('"').skip(1).step_by(2);
        let digest = image_id(fields.next()?)?;
        return Some((path(fields.next().unwrap_or_default()), digest));
    }
    // certutil before Windows 10 puts a space after each byte.
    if let Some(digest) = image_id(&line.replace(' ', "")) {
        return Some((String::new(), digest));
    }
    // sha256sum starts a line with a backslash when the name holds one.
    let line = line.trim_start_matches('\\');
    // sha256sum --tag, OpenSSL 1, OpenSSL 3, and OpenSSL 1 on a pipe.
    let tagged =
        ["SHA256 (", "SHA256(", "SHA2-256(", "("].iter().find_map(|tag| line.strip_prefix(tag));
    if let Some(rest) = tagged {
        let (name, hex) = rest.rsplit_once(')')?;
        return Some((path(name), image_id(hex.trim_start().strip_prefix('=')?.trim_start())?));
    }
    // A row of Get-FileHash starts with the algorithm.
    let line = line.strip_prefix("SHA256 ").unwrap_or(line).trim_start();
    let (hex, name) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    Some((path(name), image_id(hex)?))
}

fn path(text: &str) -> String {
    match text.trim().trim_start_matches('*') {
        "-" | "stdin" => String::new(),
        // PowerShell cuts a path to the width of its window.
        cut if cut.ends_with("...") || cut.ends_with('…') => String::new(),
        name => name.replace('\\', "/"),
    }
}
