//! The shape of the source: imports point one way, and the program uses only the library.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The names from a crate's root to a module or an item.
type ItemPath = Vec<String>;

/// The source of each module of a crate.
type Modules = BTreeMap<ItemPath, String>;

/// By each module, the siblings that it or a module inside it imports, with one such import.
type Imports = BTreeMap<ItemPath, BTreeMap<ItemPath, String>>;

fn crates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("crates")
}

fn read_modules(folder: &Path, parent: &[String], modules: &mut Modules) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut module = parent.to_vec();
        if !["mod", "lib", "main"].contains(&&*name) {
            module.push(name.clone());
        }
        if path.is_dir() {
            read_modules(&path, &module, modules);
        } else if path.extension().is_some_and(|suffix| suffix == "rs") {
            modules.insert(module, fs::read_to_string(&path).unwrap());
        }
    }
}

/// Every path of several names in `source`, with `a::{b, c}` expanded. Unit tests are left out.
fn paths_in(source: &str) -> Vec<ItemPath> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let mut paths = Vec::new();
    collect_paths(code.parse().unwrap(), &[], &mut paths);
    paths.retain(|path| path.len() > 1);
    paths
}

fn collect_paths(tokens: TokenStream, prefix: &[String], paths: &mut Vec<ItemPath>) {
    let mut path = prefix.to_vec();
    let mut colons = 0;
    for token in tokens {
        if matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':') {
            colons += 1;
            continue;
        }
        let goes_on = colons == 2;
        colons = 0;
        if !goes_on && path != prefix {
            paths.push(std::mem::replace(&mut path, prefix.to_vec()));
        }
        match token {
            TokenTree::Ident(name) => path.push(name.to_string()),
            TokenTree::Group(group) if goes_on && group.delimiter() == Delimiter::Brace => {
                collect_paths(group.stream(), &path, paths);
                path = prefix.to_vec();
            }
            TokenTree::Group(group) => collect_paths(group.stream(), &[], paths),
            TokenTree::Punct(_) | TokenTree::Literal(_) => {}
        }
    }
    if path != prefix {
        paths.push(path);
    }
}

/// `path`, as written in `module`, from the crate's root.
fn absolute(module: &[String], path: &[String]) -> Option<ItemPath> {
    let mut whole = module.to_vec();
    if !["crate", "super", "self"].contains(&&*path[0]) {
        return None;
    }
    for name in path {
        match name.as_str() {
            "crate" => whole.clear(),
            "super" => drop(whole.pop()),
            "self" => {}
            _ => whole.push(name.clone()),
        }
    }
    Some(whole)
}

/// The module that defines `item`. A name that a module takes from another is followed there.
fn home(item: &[String], uses: &BTreeMap<ItemPath, Vec<ItemPath>>) -> ItemPath {
    let length = (0..=item.len()).rfind(|length| uses.contains_key(&item[..*length])).unwrap();
    let module = &item[..length];
    let Some(name) = item.get(length) else { return module.to_vec() };
    let taken = uses[module].iter().find(|used| {
        let parent = &used[..used.len().saturating_sub(1)];
        used.last() == Some(name) && parent != module && uses.contains_key(parent)
    });
    match taken {
        Some(used) => home(used, uses),
        None => module.to_vec(),
    }
}

fn imports(modules: &Modules) -> Imports {
    let mut uses = BTreeMap::new();
    for (module, source) in modules {
        if !module.iter().any(|name| name == "tests") {
            let paths = paths_in(source);
            uses.insert(module.clone(), paths.iter().filter_map(|p| absolute(module, p)).collect());
        }
    }
    let mut imports = Imports::new();
    for (module, items) in &uses {
        for item in items as &Vec<ItemPath> {
            let target = home(item, &uses);
            // A module and its own parent are one unit, so only siblings count.
            let Some(level) = module.iter().zip(&target).position(|(a, b)| a != b) else {
                continue;
            };
            let example = format!("{} uses {}", module.join("::"), item.join("::"));
            let own = imports.entry(module[..=level].to_vec()).or_default();
            own.entry(target[..=level].to_vec()).or_insert(example);
        }
    }
    imports
}

/// For each module that imports itself through others, the shortest way in which it does.
fn cycles(imports: &Imports) -> BTreeSet<Vec<String>> {
    let mut cycles = BTreeSet::new();
    for start in imports.keys() {
        let mut seen = BTreeSet::new();
        let mut queue = std::collections::VecDeque::from([(start, Vec::new())]);
        while let Some((module, mut way)) = queue.pop_front() {
            if module == start && !way.is_empty() {
                way.sort();
                cycles.insert(way);
                break;
            }
            for (next, example) in imports.get(module).into_iter().flatten() {
                if seen.insert(next) {
                    queue.push_back((next, [&way[..], std::slice::from_ref(example)].concat()));
                }
            }
        }
    }
    cycles
}

#[test]
fn no_modules_import_each_other() {
    let mut found = Vec::new();
    for entry in fs::read_dir(crates()).unwrap() {
        let top = entry.unwrap().path();
        let source = if top.join("src").is_dir() { top.join("src") } else { top.clone() };
        let mut modules = Modules::new();
        read_modules(&source, &[], &mut modules);
        for cycle in cycles(&imports(&modules)) {
            found.push(format!("{}: {}", top.file_name().unwrap().display(), cycle.join("; ")));
        }
    }
    assert!(found.is_empty(), "import cycles:\n{}", found.join("\n"));
}

#[test]
fn a_cycle_is_found_through_exports_and_inner_modules() {
    let count = |last: &str| {
        let modules = [
            (vec![], "pub use self::{a::A, c::C};"),
            (vec!["a"], "use crate::{b::{self, B}};"),
            (vec!["b"], "use self::inner::I;"),
            (vec!["b", "inner"], "use super::B; fn f() { vec![super::super::C::new()]; }"),
            (vec!["c"], last),
        ];
        let modules = modules.map(|(path, source)| {
            (path.into_iter().map(String::from).collect::<ItemPath>(), source.to_owned())
        });
        cycles(&imports(&modules.into())).len()
    };
    assert_eq!(count("use crate::A;"), 1);
    assert_eq!(count("// use crate::A;\nconst A: &str = \"crate::a\";"), 0);
}

#[test]
fn the_program_uses_only_the_library() {
    let mut modules = Modules::new();
    read_modules(&crates().join("cli"), &[], &mut modules);
    let mut used_crates = BTreeSet::new();
    for source in modules.values() {
        let mut paths = Vec::new();
        collect_paths(source.parse().unwrap(), &[], &mut paths);
        used_crates.extend(paths.into_iter().map(|path| path[0].clone()));
    }
    used_crates.retain(|name| name.starts_with("imgverify"));
    assert_eq!(Vec::from_iter(used_crates), ["imgverify"]);
}
