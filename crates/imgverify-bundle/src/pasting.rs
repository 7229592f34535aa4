//! What copying from a page or an editor leaves in YAML, and a parser does not name.

use imgverify_engine::report::text;

/// The first line whose structure has a no-break space, and that cause in words. YAML takes one
/// for a letter, so the text often parses, and means something else.
pub fn misleading_space(yaml: &str) -> Option<(u64, &'static str)> {
    // The indentation of the key whose block of text these lines are.
    let mut block = None;
    for (number, line) in (1..).zip(yaml.lines()) {
        let indentation = line.len() - line.trim_start_matches(' ').len();
        if line.trim().is_empty() || block.is_some_and(|outer| indentation > outer) {
            continue;
        }
        let content = line.trim_start_matches([' ', '-']);
        let content = content.split(" #").next().unwrap_or_default().trim_end_matches(' ');
        if content.starts_with('#') {
            continue;
        }
        let after_key = content.split_once(':').filter(|(key, _)| !key.contains([' ', '"', '\'']));
        let value = after_key.map_or("", |(_, value)| value.trim_start_matches(' '));
        if content.starts_with(text::is_no_break_space)
            || value.starts_with(text::is_no_break_space)
        {
            return Some((number, text::false_space(line)?));
        }
        let last_word = content.rsplit(' ').next().unwrap_or_default();
        block = last_word.starts_with(['|', '>']).then_some(indentation);
    }
    None
}

/// The likely cause of a syntax error, from its line and the two before it.
pub fn cause_of_error(text: &str, error_line: u64) -> Option<&'static str> {
    let numbered = (1..=error_line).zip(text.lines());
    for (number, line) in numbered.filter(|(number, _)| number + 2 >= error_line) {
        if line.contains(text::is_no_break_space) {
            return Some("a no-break space stands for a space, on this line or just before it");
        } else if line.starts_with("```") {
            return Some("a Markdown fence was copied with it");
        } else if line.trim_start().starts_with("//") {
            return Some("a comment starts with //, and not with #");
        } else if number == error_line && line.contains('\t') {
            return Some("this line has a tab, and only spaces may indent YAML");
        }
    }
    None
}
