use serde_json::{Value, json};

use super::{Detail, Format, Text};
use crate::report::{Code, Report};

fn digest(number: usize) -> String {
    format!("sha256:{number:064x}")
}

fn report(images: usize, findings: Vec<Value>) -> Report {
    let image = |number: usize| {
        let name = format!("example.test/{}app{number}@{}", "a/".repeat(number), digest(number));
        json!({"id": digest(number), "names": [name], "platform": "linux/amd64", "status": "failed"})
    };
    let report = json!({
        "schema": 1, "verdict": "failed", "mode": "full", "finished": "2027-01-01T00:00:00Z",
        "sources": vec!["a source"; images],
        "images": (0..images).map(image).collect::<Vec<_>>(),
        "findings": findings,
        "totals": {"images": images, "layers": 1, "files": 1, "bytes": 1},
    });
    serde_json::from_value(report).unwrap()
}

fn emptied(image: usize, layer: usize, path: &str) -> Value {
    json!({
        "code": "file-modified", "severity": "error", "origin": "node", "fix": "repair it",
        "message": format!("{path} is empty"), "path": path,
        "layer": digest(layer), "images": [digest(image)],
        "containers": [{"pod": format!("p{image}"), "name": "c", "namespace": "n"}],
    })
}

fn render(report: &Report, detail: Detail) -> String {
    report.render(Format::Text(Text { detail, color: false }))
}

#[test]
fn damage_in_every_layer_of_many_images_is_one_entry() {
    let mut findings: Vec<_> = (0..1000).map(|image| emptied(image, image, "/bin/sh")).collect();
    findings.extend((0..2000).map(|n| emptied(n % 1000, 1000 + n, &format!("/data/{n}"))));
    let report = report(1000, findings);

    let text = render(&report, Detail::Terminal);
    assert!(text.lines().count() <= 100, "{text}");
    let entry = &text[text.find("error[file-modified]: 3,000 paths in 3,000 layers").unwrap()..];
    let first = entry.lines().nth(1).unwrap();
    assert!(first.contains("/bin/sh is empty") && first.ends_with("and 999 more"), "{text}");
    for part in ["and 1,991 more", "origin   node", "and 995 more, pod n/p0 (c)", "3,000 errors"] {
        assert!(entry.contains(part), "{part}\n{text}");
    }
    assert_eq!(render(&report, Detail::Verbose).matches(" is empty").count(), 3000);
}

#[test]
fn any_mix_of_findings_fits_and_leads_with_the_first() {
    let mut random = fastrand::Rng::with_seed(1);
    for size in [1, 5, 12, 30, 100, 1000] {
        for kinds in [1, 3, 10, Code::ALL.len()] {
            let mut findings = Vec::new();
            for number in 0..size {
                let mut finding = emptied(random.usize(..30), random.usize(..9), "/a");
                finding["message"] = format!("finding {number}.").into();
                finding["code"] = Code::ALL[random.usize(..kinds)].as_str().into();
                finding["fix"] = format!("fix {}", random.usize(..size)).into();
                if random.bool() {
                    finding["symptom"] = "it fails".into();
                }
                findings.push(finding);
            }
            let text = render(&report(30, findings), Detail::Terminal);
            assert!(text.lines().count() <= 100, "{text}");
            assert!(text.contains("finding 0."), "{text}");
            let is_whole = (0..size).all(|number| text.contains(&format!("finding {number}.")));
            let findings = &text[text.find("error[").unwrap()..];
            assert!(is_whole || findings.contains("--verbose"), "{text}");
        }
    }
}

#[test]
fn the_table_is_aligned_and_says_why() {
    let findings = (0..60).map(|image| emptied(image, image, "/a")).collect();
    let report = report(60, findings);
    for (detail, expected_rows) in [(Detail::Terminal, 20), (Detail::Verbose, 60)] {
        let text = render(&report, detail);
        let column = text.lines().find_map(|line| line.find("PLATFORM")).unwrap();
        let rows: Vec<_> = text.lines().filter(|line| line.starts_with("failed")).collect();
        assert_eq!(rows.len(), expected_rows);
        for row in rows {
            let end: String = row.chars().skip(column).collect();
            assert_eq!(end, "linux/amd64  file-modified", "{text}");
        }
    }
}
