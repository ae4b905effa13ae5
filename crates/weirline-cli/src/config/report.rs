//! Shows a config's mistakes, each at its line, and never a secret.

use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use crate::terminal::{has_colour, printable};

const MOST_SHOWN: usize = 50;
/// A line that holds one of these, or lies in a table that does, has its values hidden.
const SENSITIVE: [&str; 11] =
    ["pass", "secret", "token", "auth", "sasl", "ssl", "api", "header", "url", "://", "database"];

#[derive(Debug)]
pub(super) struct Mistake {
    /// Its dotted path, or nothing for a syntax error.
    pub(super) setting: String,
    pub(super) span: Option<Range<usize>>,
    pub(super) message: String,
}

fn line_around(source: &str, at: usize) -> Range<usize> {
    let at = source.floor_char_boundary(at);
    let start = source[..at].rfind('\n').map_or(0, |newline| newline + 1);
    start..source[at..].find('\n').map_or(source.len(), |newline| at + newline)
}

/// Adds one syntax error for each broken line, in place of what else was found on that line.
pub(super) fn with_syntax_errors(
    source: &str,
    errors: &[toml::de::Error],
    mut mistakes: Vec<Mistake>,
) -> Vec<Mistake> {
    let line =
        |span: &Option<Range<usize>>| span.as_ref().map(|span| line_around(source, span.start));
    let mut broken: Vec<Mistake> = Vec::new();
    for error in errors.iter().take(MOST_SHOWN) {
        let span = error.span();
        if broken.iter().all(|earlier| line(&earlier.span) != line(&span)) {
            let advice = syntax_advice(line(&span).map_or("", |line| &source[line]));
            broken.push(Mistake {
                setting: String::new(),
                span,
                message: format!("{}{advice}", error.message()),
            });
        }
    }
    if !broken.is_empty() {
        // What seems to be missing may be on a broken line.
        let stands =
            |mistake: &Mistake| broken.iter().all(|error| line(&error.span) != line(&mistake.span));
        mistakes.retain(|mistake| {
            mistake.span.is_some() && !mistake.message.starts_with("missing") && stands(mistake)
        });
    }
    mistakes.extend(broken);
    mistakes
}

fn syntax_advice(line: &str) -> &'static str {
    if line.contains(['“', '”', '‘', '’', '„']) {
        "; the line has typographic quotes, so replace them with \""
    } else if line.contains(|c: char| c.is_whitespace() && !c.is_ascii())
        || line.contains('\u{200b}')
    {
        "; the line has a no-break or invisible space, so type it again with plain ones"
    } else if line.starts_with("```") {
        "; remove this Markdown fence"
    } else if line.contains(':') && !line.contains('=') {
        "; this is TOML, so write name = \"value\""
    } else {
        ""
    }
}

pub(super) fn render(path: &Path, source: &str, mut mistakes: Vec<Mistake>) -> String {
    mistakes.sort_by_key(|mistake| mistake.span.as_ref().map_or(usize::MAX, |span| span.start));
    let renderer = if has_colour() { Renderer::styled() } else { Renderer::plain() };
    let path = path.display().to_string();
    let one = |mistake: &Mistake| {
        let title = printable(&match mistake.setting.as_str() {
            "" => mistake.message.clone(),
            setting => format!("{setting}: {}", mistake.message),
        });
        let title = Level::ERROR.primary_title(title);
        let Some(span) = &mistake.span else {
            return renderer.render(&[annotate_snippets::Group::with_title(title)]);
        };
        let line = line_around(source, span.start);
        let (above, text) = (&source[..line.start], source[line.clone()].trim_end_matches('\r'));
        let table =
            above.lines().rfind(|line| line.trim_start().starts_with('[')).unwrap_or_default();
        let context = format!("{table} {} {text}", mistake.setting).to_lowercase();
        let is_sensitive =
            SENSITIVE.iter().any(|word| context.contains(word)) || !text.contains(['=', '[', ':']);
        let text = if is_sensitive { hide_values(text) } else { text.into() };
        let within = |at: usize| text.floor_char_boundary(at - line.start);
        let marked = AnnotationKind::Primary
            .span(within(span.start.max(line.start))..within(span.end.max(line.start)));
        let number = above.matches('\n').count() + 1;
        renderer
            .render(&[title
                .element(Snippet::source(&text).path(&path).line_start(number).annotation(marked))])
    };
    let shown: Vec<_> = mistakes.iter().take(MOST_SHOWN).map(one).collect();
    let count = mistakes.len();
    format!(
        "{}\n\n{path} has {count} problem{}",
        shown.join("\n\n"),
        if count == 1 { "" } else { "s" }
    )
}

/// Stars out all of a line but its names, keeping each byte's place. The line may be broken TOML.
fn hide_values(line: &str) -> String {
    if line.trim_start().starts_with('[') && !line.contains('=') {
        return line.into();
    }
    let mut shown = String::new();
    let mut quote = None;
    let mut pieces = Vec::new();
    // A name is what stands between a line's start, a brace or a comma, and an equals sign.
    for (at, character) in line.char_indices() {
        match (quote, character) {
            (None, '"' | '\'') => quote = Some(character),
            (Some(open), _) if open == character && !line[..at].ends_with('\\') => quote = None,
            (None, '=' | '{' | ',' | '}') => pieces.push((at, character)),
            (None, '#') => break,
            _ => {}
        }
    }
    let stars = |text: &str| -> String {
        let hide =
            |c: char| if " \t\"'".contains(c) { c.to_string() } else { "*".repeat(c.len_utf8()) };
        text.chars().map(hide).collect()
    };
    let mut after_equals = false;
    for (at, mark) in pieces {
        let piece = &line[shown.len()..at];
        // In `url: postgres://user:password@host?a=b`, what stands before the sign is no name.
        let is_name = mark == '=' && !after_equals && !piece.contains(':');
        shown += &if is_name { piece.into() } else { stars(piece) };
        shown.push(mark);
        after_equals = mark == '=';
    }
    shown.clone() + &stars(&line[shown.len()..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_show_on_a_sensitive_line() {
        for (line, shown) in [
            (
                r#"p = { "sasl.password" = "a,b=c", x = 1 } # pw"#,
                r#"p = { "sasl.password" = "*****", x = * } * **"#,
            ),
            (r#"token = "é\"=, open"#, r#"token = "***"** ****"#),
            ("token = abc==", "token = ***=="),
            ("url: p://u:pw@h?a=b", "**** ************=*"),
            ("MIIEvQIBADAN", "************"),
        ] {
            assert_eq!(hide_values(line), shown);
        }
    }
}
