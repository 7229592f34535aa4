//! Parses shell scripts with brush-parser, within bounds.
//!
//! That parser recurses and backtracks with no limit of its own, so text that nests deeply is
//! refused before it gets there.

use std::{
    collections::{HashMap, HashSet},
    rc::Rc,
    sync::Arc,
    thread,
};

use brush_parser::{
    ParseError, ParserOptions, Token, ast,
    word::{self, WordPieceWithSource},
};
use imgverify_engine::report::End;

use super::{flaws, interpreter::Dialect};
use crate::{budget::Meter, problem::Objection};

/// The largest script that is followed.
pub(crate) const SCRIPT_SIZE: usize = 256 << 10;
/// The tokenizer recurses at each `$(`, `${` and `$[` that is still open.
const EXPANSIONS: usize = 4000;
const PARSER_STACK: usize = 64 << 20;
const NESTING: usize = 24;
/// The parser reads the inside of a `case` or of parentheses up to three times.
const BACKTRACKING_NESTING: usize = 6;
/// In `[[ ]]`, each `!`, `&&` and `||` nests in the tree.
const OPERATORS: usize = 1500;
/// A bound on the characters that the parser visits for one word.
const WORD_COST: usize = 4_000_000;
const WORD_COST_PER_STEP: usize = 200;
/// The steps for the thread that parses a script.
const THREAD_STEPS: usize = 20;
/// How many lines back the last whole command before a flaw is looked for.
const CUTS: usize = 3;
const ARITHMETIC_SIZE: usize = 200;

/// The tree of a script.
pub(crate) struct Script {
    /// A shell runs each command before it reads the next, so these are the ones before any `flaw`.
    pub(crate) program: ast::Program,
    pub(crate) flaw: Option<Flaw>,
    /// Where its last `exec COMMAND` starts, or 0.
    pub(crate) last_exec: usize,
    /// Where the words start that may be the rest of a value that lacks its quotes, as `b` in `a&b`.
    pub(crate) glued: Arc<HashSet<usize>>,
}

/// Where a script cannot be parsed.
#[derive(Clone, Copy)]
pub(crate) struct Flaw {
    pub(crate) line: usize,
    /// `None` if the shell may do better than the parser.
    pub(crate) objection: Option<Objection>,
}

pub(crate) type Pieces = Rc<[WordPieceWithSource]>;

/// All that has been parsed in one check, by its text.
#[derive(Default)]
pub(crate) struct Parsed {
    scripts: HashMap<(Dialect, String), Result<Rc<Script>, End>>,
    words: HashMap<String, Option<Pieces>>,
}

fn options() -> ParserOptions {
    ParserOptions { tilde_expansion_at_word_start: false, ..ParserOptions::default() }
}

impl Parsed {
    pub(crate) fn script(
        &mut self,
        text: &str,
        dialect: Dialect,
        budget: &Meter<'_>,
    ) -> Result<Rc<Script>, End> {
        if text.len() > SCRIPT_SIZE || !budget.spend_bytes(text.len()) {
            return Err(End::Limit);
        }
        let key = (dialect, text.to_owned());
        if let Some(known) = self.scripts.get(&key) {
            return known.clone();
        }
        if !budget.spend(THREAD_STEPS + text.len() / 32) {
            return Err(End::Limit);
        }
        let (left, mut steps) = (budget.left(), 0);
        let parsed = thread::scope(|scope| {
            let parser = thread::Builder::new()
                .stack_size(PARSER_STACK)
                .spawn_scoped(scope, || parse_script(text, dialect, left, &mut steps));
            parser.map_err(|_| End::Limit)?.join().map_err(|_| End::Unparsed)?
        });
        budget.spend(steps);
        let parsed = parsed.map(Rc::new);
        self.scripts.insert(key, parsed.clone());
        parsed
    }

    pub(crate) fn word(&mut self, text: &str, budget: &Meter<'_>) -> Option<Pieces> {
        budget.spend_bytes(text.len());
        if let Some(known) = self.words.get(text) {
            return known.clone();
        }
        let pieces = afford(text, budget)
            .and_then(|()| word::parse(text, &options()).ok())
            .map(Pieces::from);
        self.words.insert(text.into(), pieces.clone());
        pieces
    }
}

/// Parses text in which quotes are plain characters, such as a here-document.
pub(crate) fn document(text: &str, budget: &Meter<'_>) -> Option<Pieces> {
    afford(text, budget)?;
    word::parse_heredoc(text, &options()).ok().map(Pieces::from)
}

pub(crate) fn arithmetic(text: &str, budget: &Meter<'_>) -> Option<ast::ArithmeticExpr> {
    let backtracks = text.matches(['(', '?', '=']).count();
    if text.len() > ARITHMETIC_SIZE || backtracks > BACKTRACKING_NESTING || text.contains('[') {
        return None;
    }
    if !budget.spend_bytes((64 * text.len()) << backtracks) {
        return None;
    }
    brush_parser::arithmetic::parse(text).ok()
}

fn afford(word: &str, budget: &Meter<'_>) -> Option<()> {
    if !budget.spend(1 + word.len() / 16) {
        return None;
    }
    let cost = word_cost(word);
    (cost <= WORD_COST && budget.spend(cost / WORD_COST_PER_STEP)).then_some(())
}

/// An upper bound on the parser's work for `word`. Each bracket that may hold another multiplies it.
fn word_cost(word: &str) -> usize {
    let bytes = word.as_bytes();
    let mut cost = bytes.len();
    for (at, byte) in bytes.iter().enumerate() {
        let before = if at == 0 { b' ' } else { bytes[at - 1] };
        let (closer, factor) = match (before, byte) {
            (b'$', b'(') => (b')', 4),
            (b'$', b'{') => (b'}', 4),
            (b'$', b'[') => (b']', 4),
            (_, b'(') => (b')', 2),
            (b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z', b'[') => (b']', 32),
            _ => continue,
        };
        let next = bytes[at + 1..]
            .iter()
            .take(256)
            .find(|next| **next == closer || b"([{\"'`\\".contains(next));
        if next != Some(&closer) {
            cost = cost.saturating_mul(factor);
        }
    }
    cost
}

/// Sets `steps` to what the parser takes for `text`, and does not run it if fewer are `left`.
fn parse_script(
    text: &str,
    dialect: Dialect,
    left: usize,
    steps: &mut usize,
) -> Result<Script, End> {
    let expansions: usize =
        ["$(", "${", "$["].iter().map(|opener| text.matches(opener).count()).sum();
    if expansions > EXPANSIONS {
        return Err(End::Limit);
    }
    if text.contains('\0') || !here_documents_have_names(text) {
        return Err(End::Unparsed);
    }
    let (of_bash, open_quote) = match tokenize(text) {
        Ok(tokens) => (tokens, None),
        Err(error) => {
            let (index, line) = flaws::open_quote(&error, text).ok_or(End::Unparsed)?;
            let mut before = tokenize(&text.chars().take(index).collect::<String>())
                .map_err(|_| End::Unparsed)?;
            before.retain(|token| token.location().start.line < line);
            (before, Some(line))
        }
    };
    let for_dash = (dialect == Dialect::Dash).then(|| flaws::for_dash(&of_bash));
    let tokens = for_dash.as_ref().unwrap_or(&of_bash);
    let (cost, line_starts) = check_tokens(tokens)?;
    let mut parse = |tokens: &[Token], sh_mode: bool| {
        *steps += cost;
        let options = ParserOptions { sh_mode, ..options() };
        if *steps > left {
            Err(End::Limit)
        } else {
            Ok(brush_parser::parse_tokens(tokens, &options))
        }
    };

    // The token at which the shell stops, and what is certain about that.
    let (stop, mut objection) = match (flaws::bashism(tokens, dialect), open_quote) {
        (Some((at, objection)), _) => (at, Some(objection)),
        (None, Some(_)) => (tokens.len(), Some(Objection::Syntax)),
        (None, None) => match parse(tokens, for_dash.is_some())? {
            Ok(program) => return Ok(script_of(program, None, tokens)),
            Err(ParseError::ParsingNear(near)) => {
                let is_near = |token: &Token| token.location().start.index == near.index;
                (
                    flaws::offending(tokens, tokens.iter().position(is_near).ok_or(End::Unparsed)?),
                    None,
                )
            }
            Err(_) => (tokens.len(), None),
        },
    };
    if objection.is_none()
        && for_dash.is_some()
        && !text.contains(";&")
        && parse(&of_bash, false)?.is_ok()
    {
        objection = Some(Objection::Lacks("syntax of bash"));
    }
    for &cut in line_starts.iter().rev().filter(|cut| **cut <= stop).take(CUTS) {
        let program = match cut {
            0 => ast::Program { complete_commands: Vec::new() },
            _ => match parse(&tokens[..cut], for_dash.is_some())? {
                Ok(program) => program,
                Err(_) => continue,
            },
        };
        let command = &tokens[cut..tokens.len().min(stop + 1)];
        if objection.is_none() && flaws::is_certain(command, stop == tokens.len(), dialect) {
            objection = Some(Objection::Syntax);
        }
        // An alias can stand for any syntax.
        if dialect == Dialect::Posix || text.contains("alias ") || flaws::may_leave(command) {
            objection = None;
        }
        let line = tokens.get(stop).or(tokens.get(cut)).map(|token| token.location().start.line);
        let flaw = Flaw { line: line.or(open_quote).unwrap_or(1), objection };
        return Ok(script_of(program, Some(flaw), tokens));
    }
    Err(End::Unparsed)
}

fn tokenize(text: &str) -> Result<Vec<Token>, brush_parser::TokenizerError> {
    // After a here-document inside brackets, the tokenizer takes one more character for each of them.
    let padding = if text.contains("<<") { 1 + text.matches([')', ']', '}']).count() } else { 1 };
    let text = format!("{text}{}", "\n".repeat(padding));
    brush_parser::uncached_tokenize_str(&text, &options().tokenizer_options())
}

fn script_of(program: ast::Program, flaw: Option<Flaw>, tokens: &[Token]) -> Script {
    let is_descriptor = |word: &str| word.starts_with('{') || word.parse::<u32>().is_ok();
    let last_exec = tokens.windows(2).rev().find_map(|pair| match pair {
        [Token::Word(first, at), Token::Word(second, _)]
            if first == "exec" && !is_descriptor(second) =>
        {
            Some(at.start.index)
        }
        _ => None,
    });
    Script { program, flaw, last_exec: last_exec.unwrap_or(0), glued: glued_words(tokens).into() }
}

/// The words after an operator that touches the word before it. `a; b` and `a) b` are usual.
fn glued_words(tokens: &[Token]) -> HashSet<usize> {
    let mut glued = HashSet::new();
    let mut after_glued_operator = false;
    for pair in tokens.windows(2) {
        let touches = pair[0].location().end.index == pair[1].location().start.index;
        match pair {
            [_, Token::Operator(operator, _)] if operator == "\n" => after_glued_operator = false,
            [Token::Word(..), Token::Operator(..)] => after_glued_operator = touches,
            [Token::Operator(operator, _), Token::Word(_, location)] => {
                let is_usual = !touches && matches!(operator.as_str(), ";" | ";;" | ")");
                if after_glued_operator && !is_usual {
                    glued.insert(location.start.index);
                }
                after_glued_operator = false;
            }
            _ => {}
        }
    }
    glued
}

/// The tokenizer never ends on a here-document with an empty name.
fn here_documents_have_names(text: &str) -> bool {
    let mut rest = text;
    while let Some((_, after)) = rest.split_once("<<") {
        rest = after;
        if let Some(here_string) = after.strip_prefix('<') {
            rest = here_string;
            continue;
        }
        let name = after.strip_prefix('-').unwrap_or(after);
        let name = name.strip_prefix(' ').unwrap_or(name);
        let name = name.strip_prefix(['\'', '"', '\\']).unwrap_or(name);
        if !name.starts_with(|c: char| c.is_ascii_alphanumeric() || "_!.".contains(c)) {
            return false;
        }
    }
    true
}

/// Refuses deep nesting, and the tokens on which the parser panics or backtracks without end.
/// Gives the steps that it takes for the others, and where each line starts that is inside nothing.
fn check_tokens(tokens: &[Token]) -> Result<(usize, Vec<usize>), End> {
    if tokens.iter().filter(|token| matches!(token.to_str(), "!" | "&&" | "||")).count() > OPERATORS
    {
        return Err(End::Limit);
    }
    // The token that closes each open construct.
    let mut open: Vec<&str> = Vec::new();
    let (mut index_cost, mut visits, mut line_starts) = (0usize, 0, vec![0]);
    for (at, token) in tokens.iter().enumerate() {
        let text = token.to_str();
        let before =
            |distance: usize| at.checked_sub(distance).map_or("\n", |at| tokens[at].to_str());
        if matches!(before(2), "<<" | "<<-") && matches!(tokens[at - 2], Token::Operator(..)) {
            continue;
        }
        let next = tokens.get(at + 1).map_or("", Token::to_str);
        if text.len() > 9
            && text.bytes().all(|byte| byte.is_ascii_digit())
            && next.starts_with(['<', '>'])
        {
            return Err(End::Unparsed);
        }
        // Every word is tried as an assignment to an element of an array.
        if text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_').starts_with('[')
        {
            index_cost =
                index_cost.saturating_add(if text.starts_with('[') { 0 } else { word_cost(text) });
        }

        let after_operator = at == 0 || matches!(tokens[at - 1], Token::Operator(..));
        let after_separator = matches!(
            before(1),
            "\n" | ";" | "&" | ";;" | ";&" | ";;&" | ")" | "}" | "fi" | "done" | "esac"
        );
        let after_keyword = matches!(
            before(1),
            "if" | "then" | "elif" | "else" | "while" | "until" | "do" | "{" | "!" | "time" | "-p"
        );
        let starts_command = after_operator || after_keyword || before(2) == "function";
        let closer = match text {
            "(" => Some(")"),
            "{" => Some("}"),
            "[[" if starts_command => Some("]]"),
            "if" if starts_command => Some("fi"),
            "case" if starts_command => Some("esac"),
            "for" | "while" | "until" if starts_command => Some("done"),
            "coproc" if starts_command => return Err(End::Unparsed),
            _ => None,
        };
        if let Some(closer) = closer {
            open.push(closer);
        } else if open.last() == Some(&text) {
            let is_pattern = text == "esac" && matches!(next, ")" | "|") && before(1) != ";";
            if text == ")" || text == "]]" || (after_separator && !is_pattern) {
                open.pop();
            }
        }

        if text == "\n" && open.is_empty() && matches!(token, Token::Operator(..)) {
            line_starts.push(at + 1);
        }
        let backtracking = open.iter().filter(|closer| matches!(**closer, ")" | "esac")).count();
        if open.len() > NESTING || backtracking > BACKTRACKING_NESTING || index_cost > WORD_COST {
            return Err(End::Limit);
        }
        visits += 3usize.pow(backtracking as u32) * (1 + text.len() / 64);
    }
    Ok((visits / 4 + index_cost / WORD_COST_PER_STEP, line_starts))
}
