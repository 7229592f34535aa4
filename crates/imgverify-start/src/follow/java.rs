//! The files that `java` must open before any of a program's code runs.

use super::interpreters::{Input, options_in};
use crate::workload::{environment::Environment, text::Text};

/// The options whose value is the next argument, besides the class path.
const WITH_VALUE: &str = "--add-exports --add-modules --add-opens --add-reads --enable-native-access --limit-modules --source";
/// The starts of the options with which classes come from elsewhere too, or no program runs.
const OTHER_CLASSES: &str = "-Xbootclasspath -javaagent: -Djava.class.path -Djava.ext.dirs -Djava.endorsed.dirs \
    -XX:SharedArchiveFile -XX:Flags -XX:VMOptionsFile -Xshare:dump --class-path= --module-path= --patch-module= \
    --upgrade-module-path=";
/// The starts of the other options that are understood.
const HARMLESS: &str = "-D -X -agentlib: -agentpath: -client -d64 -da -disableassertions -dsa -ea -enableassertions -esa \
    -noverify -server -showversion -verbose --add- --enable- --illegal-access=";
/// The packages of the JDK's own main classes.
const OF_THE_JDK: &str = "java. javax. jdk. sun. com.sun.";

fn starts_with_any(word: &str, starts: &str) -> bool {
    starts.split(' ').any(|start| word.starts_with(start))
}

/// The agents, the argument file, and the jar or the class path, as far as they are known.
pub(super) fn inputs(arguments: &[Text], environment: &Environment) -> Vec<Input> {
    let variables = ["JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS", "JDK_JAVA_OPTIONS"];
    let of_variables = variables.map(|name| options_in(environment, name)).concat();
    let mut inputs: Vec<Input> = of_variables.iter().filter_map(agent).collect();
    let mut class_path = environment.listed("CLASSPATH");
    let mut has_other_classes = of_variables.iter().any(|option| {
        starts_with_any(option.prefix(), OTHER_CLASSES)
            || !starts_with_any(option.prefix(), HARMLESS)
    });
    let mut has_jar = false;
    let mut arguments = arguments.iter();
    while let Some(argument) = arguments.next() {
        inputs.extend(agent(argument));
        match argument.prefix() {
            "-jar" => has_jar = true,
            "-cp" | "-classpath" | "--class-path" => match arguments.next() {
                None | Some(Text::Any) => break,
                value => class_path = value.cloned(),
            },
            option if WITH_VALUE.split(' ').any(|known| known == option) => {
                if arguments.next() == Some(&Text::Any) {
                    break;
                }
            }
            option if starts_with_any(option, OTHER_CLASSES) => has_other_classes = true,
            option if starts_with_any(option, HARMLESS) => {}
            word if word.starts_with('-') || word.starts_with("@@") => break,
            word => {
                if let Some(file) = word.strip_prefix('@') {
                    inputs.extend(Input::new("argument file", &argument.part(file)));
                } else if has_jar {
                    inputs.extend(Input::new("jar", argument));
                } else if argument.known().is_some()
                    && !has_other_classes
                    && !starts_with_any(word, OF_THE_JDK)
                    && !word.ends_with(".java")
                {
                    inputs.extend(class_path.as_ref().and_then(any_entry));
                }
                break;
            }
        }
    }
    inputs
}

/// The file of `-javaagent:FILE=OPTIONS` or `-agentpath:FILE=OPTIONS`.
fn agent(option: &Text) -> Option<Input> {
    let word = option.known()?;
    let value = word.strip_prefix("-javaagent:").or(word.strip_prefix("-agentpath:"))?;
    Input::new("agent", &option.part(value.split('=').next()?))
}

/// The main class must be in some entry. Which one is not known, and the others need not exist.
fn any_entry(class_path: &Text) -> Option<Input> {
    let mut files = Vec::new();
    for entry in class_path.known()?.split(':') {
        files.extend(Input::new("", &class_path.part(entry.trim_end_matches('*')))?.files);
    }
    Some(Input { noun: "class path", files, endings: &[""] })
}
