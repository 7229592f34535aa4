use super::*;
use crate::{
    Options,
    report::{Container, Severity},
};

fn report(options: &Options, drafts: impl IntoIterator<Item = Draft>) -> Vec<Finding> {
    let mut collector = Collector { node: Some("n".into()), ..Collector::default() };
    for draft in drafts {
        collector.add(draft);
    }
    collector.finish(&Run::new(options)).findings
}

fn digest(number: usize) -> Digest {
    Digest::of(&number.to_le_bytes())
}

fn emptied(layer: usize, path: &str) -> Draft {
    Draft::new(Code::FileModified, format!("{path} is empty"))
        .layer(digest(layer))
        .path(path.as_bytes())
        .images([digest(layer)])
}

fn paths_counted(findings: &[Finding]) -> u64 {
    findings.iter().map(|finding| 1 + finding.omitted.unwrap_or(0)).sum()
}

#[test]
fn findings_join_only_if_origin_cause_and_fix_agree() {
    for first in [Draft::new(Code::RootfsLocked, "locked"), emptied(0, "/a")] {
        let count = |second: Draft| report(&Options::default(), [first.clone(), second]).len();
        assert_eq!(count(first.clone().images([digest(1)])), 1);
        assert_eq!(count(first.clone().symptom("it dies").severity(Severity::Warning)), 1);
        assert_eq!(count(first.clone().cause("another")), 2);
        assert_eq!(count(first.clone().fix("another")), 2);
        assert_eq!(count(first.clone().origin(Origin::Workload)), 2);
    }
}

#[test]
fn the_paths_that_matter_are_kept_in_any_order() {
    let first = ["/z/start", "/usr/bin/z", "/usr/lib/libz.so.1", "/etc/z", "/a/0"];
    let mut drafts: Vec<_> = (0..300).map(|number| emptied(0, &format!("/a/{number}"))).collect();
    drafts.extend(first.map(|path| emptied(0, path)));
    drafts.push(emptied(0, "/z/start").symptom("exec format error"));
    let pod = Container { pod: Some("p".into()), ..Container::default() };
    drafts.push(emptied(0, "/usr/share/doc/a").images([digest(1)]).containers([pod.clone()]));

    let findings = report(&Options::default(), drafts.clone());
    let paths: Vec<_> = findings.iter().flat_map(|f| &f.path).map(ToString::to_string).collect();
    assert_eq!(paths[..5], first);
    assert_eq!((findings.len(), paths_counted(&findings)), (100, 305));
    assert_eq!((findings[99].images.len(), &findings[99].containers), (2, &vec![pod.into()]));

    drafts.reverse();
    assert_eq!(report(&Options::default(), drafts), findings);
}

#[test]
fn damage_in_many_layers_is_counted_and_not_kept() {
    let drafts = (0..20_000).map(|number| emptied(number % 200, &format!("/a/{number}")));
    let findings = report(&Options::default(), drafts);
    assert_eq!((findings.len(), paths_counted(&findings)), (200 * 25, 20_000));
}

#[test]
fn deny_raises_and_allow_has_the_last_word() {
    let severities = |options: Options| {
        let drafts = [
            Draft::new(Code::ImageReferenced, "a").expected("docker.io/library/a:1"),
            Draft::new(Code::Leftover, "b"),
            Draft::new(Code::Unverified, "c"),
        ];
        let mut findings = report(&options, drafts);
        findings.sort_by(|one, other| one.message.cmp(&other.message));
        findings.iter().map(|finding| finding.severity).collect::<Vec<_>>()
    };
    use Severity::{Error, Note, Warning};
    let options = Options::default;
    assert_eq!(severities(options()), [Warning, Note, Warning]);
    assert_eq!(severities(options().deny(Code::Leftover)), [Warning, Error, Warning]);
    assert_eq!(severities(options().deny_warnings()), [Error, Note, Error]);
    let but_one = options().deny_warnings().allow_for(Code::ImageReferenced, "a");
    assert_eq!(severities(but_one), [Note, Note, Error]);
}
