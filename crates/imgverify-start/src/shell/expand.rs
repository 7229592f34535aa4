//! The expansion of words.

use std::mem;

use brush_parser::{
    ast,
    word::{WordPiece, WordPieceWithSource},
};
use imgverify_engine::report::End;

use super::{
    fields::{self, Part},
    interpreter::{Abort, Dialect, Shell, UNDECIDED},
    pattern::Pattern,
    state::{Setting, State},
};
use crate::{
    container::process::Status,
    shell::syntax,
    workload::{provenance::Trust, text::Text},
};

/// The most words that one word may become.
const FIELDS: usize = 1000;

/// Whether bash would expand braces or a tilde in the word. Neither is worked out.
fn has_braces_or_tilde(parts: &[Part], in_assignment: bool) -> bool {
    let literal =
        |part: &Part| if let Part::Literal(text) = part { text.clone() } else { "_".into() };
    let outline: String = parts.iter().map(literal).collect();
    let in_braces = outline.split_once('{').and_then(|(_, rest)| rest.rsplit_once('}'));
    let has_braces =
        in_braces.is_some_and(|(inside, _)| inside.contains(',') || inside.contains(".."));
    (has_braces && !in_assignment)
        || outline.starts_with('~')
        || outline.contains(":~")
        || outline.contains("=~")
}

/// The commands in backquotes, from which the shell first removes some backslashes.
fn without_backslashes(commands: &str, quoted: bool) -> String {
    let (mut plain, mut characters) = (String::new(), commands.chars().peekable());
    while let Some(next) = characters.next() {
        let is_escaped = |c: &char| next == '\\' && ("$`\\".contains(*c) || (quoted && *c == '"'));
        plain.push(characters.next_if(is_escaped).unwrap_or(next));
    }
    plain
}

impl Shell<'_, '_> {
    /// Expands `word`, and a `~` at its start that stands for HOME.
    fn expand_from_home(&mut self, word: &str, state: &mut State) -> Result<Vec<Part>, Abort> {
        let Some(rest) =
            word.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))
        else {
            return self.expand(word, false, state);
        };
        let home = self.value_of("HOME", state).text().filter(|home| *home != Text::Any);
        let mut parts = vec![Part::Quoted(home.unwrap_or_else(Text::unknown))];
        parts.extend(self.expand(rest, false, state)?);
        Ok(parts)
    }

    pub(super) fn expand_words(
        &mut self,
        words: &[ast::Word],
        state: &mut State,
    ) -> Result<Vec<Text>, Abort> {
        let mut fields = Vec::new();
        for word in words {
            fields.extend(self.expand_fields(&word.value, state)?);
        }
        Ok(fields)
    }

    /// Expands `word`, splits it, and matches it against file names.
    pub(super) fn expand_fields(
        &mut self,
        word: &str,
        state: &mut State,
    ) -> Result<Vec<Text>, Abort> {
        let parts = self.expand_from_home(word, state)?;
        if has_braces_or_tilde(&parts, false) {
            return Ok(vec![Text::Any]);
        }
        let separators = state.process.environment.get("IFS").unwrap_or_else(|| " \t\n".into());
        let unquoted = parts.iter().filter(|part| matches!(part, Part::Unquoted(_)));
        let split: usize = unquoted.map(Part::len).sum();
        if split > 0 {
            self.spend_bytes(2 * (split + separators.prefix().len()))?;
        }
        let mut texts = Vec::new();
        for field in fields::split(&parts, separators.known()) {
            self.spend_bytes(64)?;
            match (field.glob, state.options.noglob) {
                (None, _) | (_, Setting::On) => texts.push(field.text),
                (Some(glob), Setting::Off) => texts.extend(self.glob(&glob, field.text, state)),
                (Some(_), Setting::Either) => texts.push(Text::Any),
            }
        }

        Ok(if texts.len() > FIELDS { vec![Text::Any] } else { texts })
    }

    /// Expands `word` into one string, as in an assignment.
    pub(super) fn expand_text(&mut self, word: &str, state: &mut State) -> Result<Text, Abort> {
        let parts = self.expand_from_home(word, state)?;
        Ok(if has_braces_or_tilde(&parts, true) { Text::unknown() } else { fields::join(&parts) })
    }

    /// Expands `word` into a pattern, if all of it is known and understood.
    pub(super) fn expand_pattern(
        &mut self,
        word: &str,
        state: &mut State,
    ) -> Result<Option<Pattern>, Abort> {
        let parts = self.expand(word, false, state)?;
        if has_braces_or_tilde(&parts, true) {
            return Ok(None);
        }
        self.spend_bytes(32 * parts.iter().map(Part::len).sum::<usize>())?;
        Ok(fields::pattern(&parts).and_then(|pattern| Pattern::parse(&pattern)))
    }

    /// Whether `subject` matches the pattern `word`, if that is known.
    pub(super) fn matches(
        &mut self,
        subject: &Text,
        word: &str,
        state: &mut State,
    ) -> Result<Option<bool>, Abort> {
        let Some(pattern) = self.expand_pattern(word, state)? else { return Ok(None) };
        self.spend(pattern.cost(subject.prefix()))?;
        Ok(state.options.nocasematch.decide(|ignores_case| {
            if ignores_case {
                pattern
                    .in_lower_case()?
                    .matches_text(&subject.part(&subject.prefix().to_lowercase()))
            } else {
                pattern.matches_text(subject)
            }
        }))
    }

    /// Expands text in which quotes are plain characters.
    pub(super) fn expand_document(&mut self, text: &str, state: &mut State) -> Result<Text, Abort> {
        self.spend_bytes(text.len())?;
        if !text.contains(['$', '`', '\\']) {
            return Ok(text.into());
        }
        match syntax::document(text, self.container.budget) {
            Some(pieces) => Ok(fields::join(&self.expand_pieces(&pieces, true, state)?)),
            None => self.unparsed(text, state).map(|()| Text::unknown()),
        }
    }

    pub(super) fn expand(
        &mut self,
        word: &str,
        quoted: bool,
        state: &mut State,
    ) -> Result<Vec<Part>, Abort> {
        if !word.contains(['$', '`', '\\', '"', '\'']) {
            self.spend_bytes(32 + word.len())?;
            let part = if quoted { Part::Quoted(word.into()) } else { Part::Literal(word.into()) };
            return Ok(vec![part]);
        }
        let Some(pieces) = self.container.parsed.word(word, self.container.budget) else {
            self.unparsed(word, state)?;
            return Ok(vec![Part::Unquoted(Text::Any)]);
        };
        self.deeper(|shell| shell.expand_pieces(&pieces, quoted, state))
    }

    /// Allows for what a word that cannot be parsed may do.
    fn unparsed(&mut self, word: &str, state: &mut State) -> Result<(), Abort> {
        if word.contains(":=") || word.contains("$((") {
            return Err(Abort::Undecided(End::Unparsed));
        }
        if word.contains("$(") || word.contains('`') {
            state.process.changes =
                self.as_process(state, |container| container.undecided(End::Unparsed)).changes;
            self.substituted = Some((Status::Unknown, None));
        }
        Ok(())
    }

    fn expand_pieces(
        &mut self,
        pieces: &[WordPieceWithSource],
        quoted: bool,
        state: &mut State,
    ) -> Result<Vec<Part>, Abort> {
        let result = |text: Text| Part::expanded(text, quoted);
        let mut parts = Vec::new();
        for piece in pieces {
            let before = parts.len();
            match &piece.piece {
                WordPiece::Text(text) if quoted => parts.push(Part::Quoted(text.as_str().into())),
                WordPiece::Text(text) => parts.push(Part::Literal(text.clone())),
                WordPiece::SingleQuotedText(text) => parts.push(Part::Quoted(text.as_str().into())),
                WordPiece::EscapeSequence(text) => {
                    parts.push(Part::Quoted(text.get(1..).unwrap_or_default().into()))
                }
                WordPiece::DoubleQuotedSequence(inner) if inner.is_empty() => {
                    parts.push(Part::Quoted("".into()))
                }
                WordPiece::DoubleQuotedSequence(inner) => {
                    parts.extend(self.expand_pieces(inner, true, state)?)
                }
                WordPiece::AnsiCQuotedText(text) => parts.push(Part::Quoted(self.unescape(text))),
                WordPiece::GettextDoubleQuotedSequence(_) => return Err(UNDECIDED),
                WordPiece::TildeExpansion(_) => parts.push(Part::Quoted(Text::unknown())),
                WordPiece::ParameterExpansion(expression) => {
                    parts.extend(self.expand_parameter(expression, quoted, state)?)
                }
                WordPiece::CommandSubstitution(commands) => {
                    let commands = commands.as_str().into();
                    parts.push(result(self.substitute(&commands, before > 0, state)));
                }
                WordPiece::BackquotedCommandSubstitution(commands) => {
                    let commands = without_backslashes(commands, quoted).into();
                    parts.push(result(self.substitute(&commands, before > 0, state)));
                }
                WordPiece::ArithmeticExpression(expression) => {
                    let value = self.arithmetic(&expression.value, state)?;
                    let text = value.map_or(Text::unknown(), |value| value.to_string().into());
                    parts.push(result(text.with(self.source.provenance.at_most(Trust::Secret), 0)));
                }
            }
            let size: usize = parts[before..].iter().map(|part| 32 + part.len()).sum();
            self.spend_bytes(32 + size)?;
        }
        Ok(parts)
    }

    /// The value of `$'text'`.
    fn unescape(&self, text: &str) -> Text {
        let plain = text.replace("\\n", "\n").replace("\\t", "\t");
        let is_understood =
            matches!(self.dialect, Dialect::Bash | Dialect::Busybox) && !plain.contains('\\');
        if is_understood { plain.into() } else { Text::unknown() }
    }

    /// The value of `$(commands)`, which `is_inside` a word if something comes before it.
    fn substitute(&mut self, commands: &Text, is_inside: bool, state: &mut State) -> Text {
        // It may be a part of a value that lacks its quotes.
        let mut provenance = self.source.provenance.clone();
        if is_inside || provenance.trust < Trust::Scripted {
            provenance = provenance.at_most(Trust::Fragment);
        }
        let commands = &commands.with(provenance, 0);

        // bash reads `$(< file)` itself.
        if commands.prefix().trim_start().starts_with('<')
            && !commands.prefix().contains(['|', ';', '&', '(', '\n'])
        {
            self.substituted = Some((Status::Unknown, None));
            return Text::unknown();
        }
        let outer = mem::replace(&mut self.capturing, true);
        let ending = self.subshell(state, |shell, mut child| {
            // Shells differ in whether it inherits `set -e`.
            if child.options.errexit == Setting::On {
                child.options.errexit = Setting::Either;
            }
            shell.eval(commands, child)
        });
        self.capturing = outer;
        state.process.changes = ending.changes;
        if ending.fault.is_some() {
            state.sought.clone_from(&ending.fault);
        }
        self.substituted = Some((ending.status, ending.fault));
        ending.output.part(ending.output.prefix().trim_end_matches('\n'))
    }
}
