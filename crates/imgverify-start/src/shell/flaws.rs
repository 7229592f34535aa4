//! The syntax errors that a shell would find.
//!
//! The parser reads bash, and refuses a few scripts that bash takes. So an error of its own counts
//! only where it is known to agree with the shells.

use brush_parser::{Token, TokenizerError};

use super::interpreter::Dialect;
use crate::problem::Objection;

/// The words that end a list, and cannot begin a command.
const CLOSING: [&str; 9] = ["then", "else", "elif", "fi", "do", "done", "esac", "}", ";;"];

fn is_operator(token: Option<&Token>, operator: &str) -> bool {
    matches!(token, Some(Token::Operator(text, _)) if text == operator)
}

fn starts_command(tokens: &[Token], at: usize) -> bool {
    match at.checked_sub(1).map(|before| &tokens[before]) {
        None => true,
        Some(Token::Operator(operator, _)) => !operator.contains(['<', '>']),
        Some(Token::Word(word, _)) => ["then", "else", "do", "{"].contains(&word.as_str()),
    }
}

/// The tokens as dash reads them: `&>` is two, and `function` is a word like any other.
pub(super) fn for_dash(tokens: &[Token]) -> Vec<Token> {
    let mut read = Vec::new();
    for token in tokens {
        match token {
            Token::Operator(operator, span) if operator.starts_with("&>") => {
                read.push(Token::Operator("&".into(), span.clone()));
                read.push(Token::Operator(operator[1..].into(), span.clone()));
            }
            Token::Word(word, span)
                if word == "function" && read.last().is_none_or(|last| last.to_str() != "for") =>
            {
                read.push(Token::Word("'function'".into(), span.clone()));
            }
            _ => read.push(token.clone()),
        }
    }
    read
}

/// The first token of some syntax that only bash has.
pub(super) fn bashism(tokens: &[Token], dialect: Dialect) -> Option<(usize, Objection)> {
    if !matches!(dialect, Dialect::Dash | Dialect::Busybox) {
        return None;
    }
    for (at, token) in tokens.iter().enumerate() {
        let opens = is_operator(tokens.get(at + 1), "(");
        let what = match token {
            Token::Operator(operator, _) if operator == "<<<" => "a here-string",
            Token::Operator(operator, _) if operator == "|&" => "the pipe |&",
            Token::Word(word, _) if opens && word.ends_with('=') => "an array",
            Token::Word(word, _) if opens && word == "for" && starts_command(tokens, at) => {
                "for (( ))"
            }
            _ if dialect == Dialect::Busybox || !opens => continue,
            Token::Operator(operator, _) if operator == "<" || operator == ">" => {
                "process substitution"
            }
            Token::Word(word, _)
                if is_operator(tokens.get(at + 2), ")") && word.contains(['-', '.', ':']) =>
            {
                "a function's name with punctuation"
            }
            _ => continue,
        };
        return Some((at, Objection::Lacks(what)));
    }
    None
}

/// The token that the parser could not take, given the last that it looked at. It tries each word
/// as the name of an array, and so looks one past a keyword.
pub(super) fn offending(tokens: &[Token], near: usize) -> usize {
    let ends_command = is_operator(tokens.get(near), "\n") || is_operator(tokens.get(near), ";");
    match near.checked_sub(1) {
        Some(at) if ends_command && CLOSING.contains(&tokens[at].to_str()) => at,
        _ => near,
    }
}

/// Whether dash, which runs the body of `function name {` as it reads it, may never get to its end.
pub(super) fn may_leave(command: &[Token]) -> bool {
    command.first().is_some_and(|first| first.to_str() == "'function'")
        && !is_operator(command.get(2), "(")
        && command.iter().any(|token| token.to_str() == "exec")
}

/// Whether every shell refuses `command`, whose last token the parser could not take. With
/// `is_unfinished`, the script has ended instead.
pub(super) fn is_certain(command: &[Token], is_unfinished: bool, dialect: Dialect) -> bool {
    let has_crlf_keyword = (0..command.len()).any(|at| {
        let word = command[at].to_str().strip_suffix('\r').unwrap_or_default();
        let follows_case = at >= 2 && command[at - 2].to_str() == "case";
        ((CLOSING.contains(&word) || word == "{") && starts_command(command, at))
            || (word == "in" && follows_case)
    });
    if has_crlf_keyword {
        return true;
    }
    for (at, token) in command.iter().enumerate() {
        let (text, next) = (token.to_str(), command.get(at + 1));
        let is_unsure = match text {
            "select" | "coproc" | "time" | ";&" => true,
            "[[" => dialect != Dialect::Dash,
            "(" => is_operator(next, "("),
            // As in `for name do`.
            "for" => !command[at..].iter().any(|token| token.to_str() == "in"),
            _ => {
                (text.starts_with('{') && text.ends_with('}'))
                    || (text.contains("$(") && (text.contains('\n') || text.contains("case")))
                    || (text.ends_with('=') && is_operator(next, "("))
            }
        };
        if is_unsure {
            return false;
        }
    }
    match command {
        _ if is_unfinished => true,
        [.., before, last] if CLOSING.contains(&last.to_str()) => {
            // A pattern of `case` may be any word.
            !command.iter().any(|token| token.to_str() == "case")
                && matches!(before.to_str(), "\n" | ";" | "then" | "else" | "do" | "{")
        }
        [last] => CLOSING.contains(&last.to_str()),
        // As in `print("text")`.
        [Token::Word(name, _), open, Token::Word(..)] => {
            name != "function" && name != "!" && is_operator(Some(open), "(")
        }
        // As in `echo a (b)`.
        [Token::Word(name, _), ..] => {
            let words = command.iter().take_while(|token| matches!(token, Token::Word(..))).count();
            let is_keyword =
                ["!", "{", "case", "function", "if", "until", "while"].contains(&name.as_str());
            words > 1 && is_operator(command.get(words), "(") && !is_keyword
        }
        _ => false,
    }
}

/// The character and the line at which a quote opens that is certain never to be closed.
pub(super) fn open_quote(error: &TokenizerError, text: &str) -> Option<(usize, usize)> {
    let (TokenizerError::UnterminatedSingleQuote(at) | TokenizerError::UnterminatedDoubleQuote(at)) =
        error
    else {
        return None;
    };
    // Inside these, the tokenizer may pair quotes in another way than a shell does.
    let nests = ["<<", "$'", "`", "$(", "${"].iter().any(|opener| text.contains(opener));
    (!nests).then_some((at.index, at.line))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Budget, shell::syntax::Parsed};

    fn objection(text: &str, dialect: Dialect) -> Option<Objection> {
        let script = Parsed::default().script(text, dialect, &Budget::default().meter(()));
        script.ok()?.flaw?.objection
    }

    #[test]
    fn odd_scripts_that_the_shells_take_raise_nothing() {
        let of_all = [
            "for a do :; done",
            "for a in; do :; done",
            "for a in do done; do :; done",
            "for a\nin b\ndo :\ndone",
            "case a in esac",
            "case a in (a) ;; done | fi) : ;; b) esac",
            "case a\nin a) if :; then :; fi esac",
            "if (:) then :; fi",
            "if :; then if :; then :; fi fi",
            "while false; do { :; } done",
            "{ { :; } }",
            "{ (:) }",
            "f() (:)\ng()\n{\n:\n}\nh() if :; then :; fi",
            "((:) || (:))",
            "!(false)",
            "a=$(case a in a) echo;; esac)",
            "a=$(echo # it's\n)",
            "a=`echo # it's`",
            "echo done fi } { function then",
            "a=1 done",
            "cat <<E\nit's <<< a=(\nE\n",
            "cat <<E |\na\nE\ncat",
            "cat <<E",
            "echo a &>/dev/null",
            "echo a#'b' \\' # it's",
            ": &&\n\n# a\n:",
            "echo $((1 << 2))",
            "echo a\\",
        ];
        let of_bash = [
            "for a in b; { :; }",
            "for ((;;)) { break; }",
            "for ((;;)) do break; done",
            "select a in b; do :; done",
            "{ :; } {a}>/dev/null",
            "while read; do :; done {a}</dev/null",
            "function f ( : )",
            "function f\n{ :; }",
            "if [[ a =~ (b|c)\\ d ]] then :; fi",
            "if ((1)) then :; fi",
            "declare -A a=(\n[b]=c # it's\n)",
            "time (:)",
            "a=(done fi)",
            "shopt -s extglob\ncase a in @(a|b)) ;; esac",
        ];
        let mut wrong = Vec::new();
        for (texts, dialects) in [
            (&of_all[..], &[Dialect::Bash, Dialect::Dash, Dialect::Busybox][..]),
            (&of_bash, &[Dialect::Bash]),
        ] {
            for text in texts {
                if dialects.iter().any(|dialect| objection(text, *dialect).is_some()) {
                    wrong.push(text);
                }
            }
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
    }

    #[test]
    fn common_mistakes_are_certain() {
        for text in [
            "if :; then\n:\n",
            "if [ a ] then\n:\nfi",
            "if :; then\nfi",
            "f() {\r\n:\r\n}\r\n",
            "for a in b; do\r\n:\r\ndone\r\n",
            "case a in\r\na) ;;\r\nesac\r\n",
            ":\ndone",
            "echo a (b)",
            "echo \"a\n",
        ] {
            assert_eq!(objection(text, Dialect::Bash), Some(Objection::Syntax), "{text:?}");
        }
    }
}
