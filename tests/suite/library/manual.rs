//! The README's commands, and the links and the size of the manual.

use std::{
    fs,
    path::{Path, PathBuf},
};

use testkit::Setup;

use crate::node::{faults::Fixture, remedies::PRIVATE_HOST};

fn pages(folder: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == "md")).collect()
}

/// The lines of a page, each with the language of the code block that it is in, if any.
fn lines(page: &Path) -> Vec<(Option<String>, String)> {
    let (mut lines, mut language) = (Vec::new(), None);
    for line in fs::read_to_string(page).unwrap().lines() {
        match line.strip_prefix("```") {
            Some(name) if language.is_none() => language = Some(name.to_owned()),
            Some(_) => language = None,
            None => lines.push((language.clone(), line.to_owned())),
        }
    }
    lines
}

/// The anchors that GitHub gives to the headings of a page.
fn anchors(page: &Path) -> Vec<String> {
    let mut anchors = Vec::new();
    for (language, line) in lines(page) {
        if language.is_none() && line.starts_with('#') {
            let mut title = line.trim_start_matches('#').trim().to_lowercase();
            title.retain(|letter| letter.is_alphanumeric() || " -_".contains(letter));
            anchors.push(title.replace(' ', "-"));
        }
    }
    anchors
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut links, mut broken) = (0, Vec::new());
    for page in [pages("."), pages("docs")].concat() {
        for (_, line) in lines(&page).into_iter().filter(|(language, _)| language.is_none()) {
            for rest in line.split("](").skip(1) {
                let link = rest.split(')').next().unwrap();
                let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
                let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
                if !target.exists()
                    || (!anchor.is_empty() && !anchors(&target).contains(&anchor.into()))
                {
                    broken.push(format!("{}: {link}", page.display()));
                }
                links += 1;
            }
        }
    }
    assert!(links > 50 && broken.is_empty(), "{links} links, of which {broken:#?} are broken");
}

#[test]
fn the_manual_stays_short() {
    let mut pages = pages("docs");
    pages.retain(|page| !page.ends_with("findings.md"));
    let words = |page| fs::read_to_string(page).unwrap().split_whitespace().count();
    let words: usize = pages.iter().map(words).sum();
    assert!(pages.len() <= 12 && words <= 12_000, "{} pages, {words} words", pages.len());
}

#[test]
#[ignore = "needs root: run scripts/test"]
fn the_commands_in_the_readme_work() {
    let fixture = Fixture::new(Setup { before: PRIVATE_HOST.into(), ..Setup::new("overlayfs") });
    let node = &fixture.node;
    let fixtures = Path::new("fixtures").canonicalize().unwrap();
    node.sh(&format!(
        "cd $HOME; cp -r {fixtures:?} .; cp fixtures/bundle.tar.zst k3s-airgap-images.tar.zst
        mount -t tmpfs tmpfs /mnt; mkdir -p /mnt/var/lib; cp -a $ROOT /mnt/var/lib/containerd"
    ))
    .success();

    let mut ran = 0;
    for (language, line) in lines(Path::new("README.md")) {
        // That script is running this test.
        if language.as_deref() != Some("sh") || line.starts_with("scripts/test ") {
            continue;
        }
        let command = line.replace("cargo run --release --", "imgverify");
        node.sh(&format!("cd $HOME; {command}")).success();
        ran += 1;
    }
    assert!(ran >= 7, "{ran}");
    node.sh("imgverify airgap --importer ctr $HOME/images.tar").success().says("3 images");
}
