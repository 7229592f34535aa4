//! The utilities with which scripts prepare files, and what each must be allowed to write.

use imgverify_engine::layer::meta::Kind;

use super::{options::Syntax, utilities::files_of_sed};
use crate::{
    container::{Container, process::Ending, writes::Write},
    runc::user,
    workload::text::Text,
};

/// With any other option, the command is not judged.
fn syntax_of(name: &str) -> Option<Syntax> {
    let (flags, with_value) = match name {
        "mkdir" => ("-p --parents -v", "-m --mode"),
        "touch" => ("", ""),
        "tee" => ("-a", ""),
        "chmod" | "chown" => ("-R --recursive -v -c", ""),
        "cp" | "mv" | "ln" => ("-a -f -p -r -R -s -v", ""),
        "sed" => ("-i -E -r", "-e"),
        _ => return None,
    };
    Some(Syntax { flags, with_value })
}

impl Container<'_> {
    /// The ending of the utility `name`, if one of its writes is certain to fail.
    pub(super) fn failed_writer(&mut self, name: &str, arguments: &[Text]) -> Option<Ending> {
        let (options, operands) = syntax_of(name)?.split(arguments)?;
        if operands.iter().any(|operand| *operand == Text::Any || operand.prefix().starts_with('-'))
        {
            return None;
        }
        let has = |wanted: &[&str]| options.iter().any(|(option, _)| wanted.contains(option));
        let (files, write) = match (name, operands) {
            ("mkdir", _) if has(&["-p", "--parents"]) => {
                (operands.to_vec(), Write::CreateWithParents)
            }
            ("mkdir" | "touch", _) => (operands.to_vec(), Write::Create),
            ("tee", _) => (operands.to_vec(), Write::Open),
            ("chmod", [_, files @ ..]) => (files.to_vec(), Write::Mode),
            ("chown", [owner, files @ ..]) => (files.to_vec(), Write::Owner(self.uid_in(owner))),
            // It writes a new file beside the old one.
            ("sed", _) if has(&["-i"]) => {
                let beside = |file: &Text| file.followed_by(&".sed".into());
                (files_of_sed(arguments).into_iter().map(beside).collect(), Write::Create)
            }
            ("cp" | "mv" | "ln", [source, target]) => {
                let found = self.resolve(target.known()?.as_bytes()).ok()?;
                let mut file = target.clone();
                if found.is_ok_and(|(_, stat)| stat.kind == Kind::Directory) {
                    file = file
                        .followed_by(&format!("/{}", source.known()?.rsplit('/').next()?).into());
                }
                (vec![file], Write::Create)
            }
            _ => return None,
        };
        files.iter().find_map(|file| self.failed_write(file, write))
    }

    /// The user's id in `user` or `user:group`.
    fn uid_in(&mut self, owner: &Text) -> Option<u32> {
        let name = owner.known()?.split(':').next()?;
        name.parse()
            .ok()
            .or_else(|| Some(user::number(self.accounts("/etc/passwd")?.row(name)?, 2)))
    }
}
