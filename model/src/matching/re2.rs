//! Rewrites Go's regular expression syntax into the `regex` crate's.
//!
//! The two mostly agree, and differ silently where they don't: `\d`, `\w`, `\s` and `\b` are ASCII
//! in Go; `&&`, `--` and `[` inside a class, `\<` and a stray `{` are plain characters; and Go has
//! `\Q…\E` and octal escapes.

/// The largest count that Go allows in `{n,m}`.
const MAX_REPEAT: u32 = 1000;

/// Translates a Go regular expression. Also returns the name and number of each named group.
pub(super) fn translate(source: &str) -> Result<(String, Vec<(String, usize)>), String> {
    let mut input = Input(source);
    let (mut out, mut names, mut groups) = (String::new(), Vec::new(), 0);
    let mut after_repeat = false;
    while !input.0.is_empty() {
        if let Some(repeat) = input.repeat()? {
            if after_repeat {
                return Err("a repetition is repeated".into());
            }
            after_repeat = true;
            out.push_str(repeat);
            continue;
        }
        after_repeat = false;
        if input.eat("(?P<") || input.eat("(?<") {
            let name = input.until(">").filter(|name| is_group_name(name));
            groups += 1;
            names.push((name.ok_or("look-behind, or a bad group name")?.to_owned(), groups));
            out.push('(');
        } else if input.eat("(?") {
            let end = input.0.find(|c| !"imsU-".contains(c)).unwrap_or(input.0.len());
            let flags = input.take(end);
            match input.next()? {
                ')' if flags.is_empty() => {}
                close @ (':' | ')') => out.push_str(&format!("(?{flags}{close}")),
                _ => return Err("look-ahead, or an unknown flag".into()),
            }
        } else if input.eat("\\Q") {
            let quoted = input.until("\\E").unwrap_or_else(|| input.take(input.0.len()));
            out.extend(quoted.chars().map(literal));
        } else if let Some(boundary) = input.eat_any(&["\\b", "\\B", "\\A", "\\z"]) {
            out.push_str(&format!("(?-u:{boundary})"));
        } else if let Some(class) = input.named_class()? {
            out.push_str(&class);
        } else if input.eat("[") {
            out.push_str(&input.class()?);
        } else if let Some(operator) = input.eat_any(&["(", ")", "|", ".", "^", "$"]) {
            if operator == "(" {
                groups += 1;
            }
            out.push_str(operator);
        } else {
            out.push_str(&literal(input.character()?));
        }
    }
    Ok((out, names))
}

fn is_group_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// A regular expression that matches only `c`, inside a class or outside.
fn literal(c: char) -> String {
    if c.is_alphanumeric() { c.into() } else { format!("\\x{{{:x}}}", u32::from(c)) }
}

/// The part of the Go expression that has not been read yet.
struct Input<'a>(&'a str);

impl<'a> Input<'a> {
    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.0.split_at(bytes);
        self.0 = rest;
        taken
    }

    fn next(&mut self) -> Result<char, String> {
        let c = self.0.chars().next().ok_or("a bracket is not closed")?;
        self.take(c.len_utf8());
        Ok(c)
    }

    fn eat(&mut self, prefix: &str) -> bool {
        let Some(rest) = self.0.strip_prefix(prefix) else { return false };
        self.0 = rest;
        true
    }

    fn eat_any(&mut self, prefixes: &[&'static str]) -> Option<&'static str> {
        prefixes.iter().copied().find(|prefix| self.eat(prefix))
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (taken, rest) = self.0.split_once(end)?;
        self.0 = rest;
        Some(taken)
    }

    /// Reads a repetition, if one is next: `*`, `+`, `?`, `{n}`, `{n,}` or `{n,m}`, with the `?` that
    /// makes it lazy.
    fn repeat(&mut self) -> Result<Option<&'a str>, String> {
        let length = if self.0.starts_with(['*', '+', '?']) {
            1
        } else if let Some((inside, _)) = self.0.strip_prefix('{').and_then(|s| s.split_once('}')) {
            let counts = match inside.split_once(',') {
                None => [inside, inside],
                Some((least, "")) => [least, least],
                Some(both) => both.into(),
            };
            let is_count = |n: &&str| {
                let digits = !n.is_empty() && n.bytes().all(|byte| byte.is_ascii_digit());
                digits && (*n == "0" || !n.starts_with('0'))
            };
            if !counts.iter().all(is_count) {
                return Ok(None);
            }
            if counts.iter().any(|n| !n.parse().is_ok_and(|n: u32| n <= MAX_REPEAT)) {
                return Err(format!("a repeat count is above {MAX_REPEAT}"));
            }
            inside.len() + 2
        } else {
            return Ok(None);
        };
        let lazy = self.0[length..].starts_with('?');
        Ok(Some(self.take(length + usize::from(lazy))))
    }

    /// Translates a class such as `\d` or `\pL`, if one is next. The result is valid inside brackets
    /// and outside.
    fn named_class(&mut self) -> Result<Option<String>, String> {
        for (plain, negated, members) in
            [("\\d", "\\D", "0-9"), ("\\w", "\\W", "0-9A-Za-z_"), ("\\s", "\\S", r"\t\n\f\r ")]
        {
            if let Some(found) = self.eat_any(&[plain, negated]) {
                return Ok(Some(format!("[{}{members}]", if found == plain { "" } else { "^" })));
            }
        }
        let Some(found) = self.eat_any(&["\\p", "\\P"]) else { return Ok(None) };
        let name = match self.next()? {
            '{' => self.until("}").ok_or("a Unicode class is not closed")?.to_owned(),
            letter => letter.into(),
        };
        let positive = (found == "\\p") != name.starts_with('^');
        let name = name.trim_start_matches('^');
        Ok(Some(format!("\\{}{{{name}}}", if positive { 'p' } else { 'P' })))
    }

    /// Translates a character class whose opening `[` has been read.
    fn class(&mut self) -> Result<String, String> {
        let mut out = String::from(if self.eat("^") { "[^" } else { "[" });
        let mut first = true;
        while std::mem::take(&mut first) || !self.eat("]") {
            if let Some(end) = self.0.strip_prefix("[:").and_then(|rest| rest.find(":]")) {
                out.push_str(self.take(end + 4));
            } else if let Some(class) = self.named_class()? {
                out.push_str(&class);
            } else {
                out.push_str(&literal(self.character()?));
                if !self.0.starts_with("-]") && self.eat("-") {
                    out.push('-');
                    out.push_str(&literal(self.character()?));
                }
            }
        }
        Ok(out + "]")
    }

    /// Reads one character, plain or escaped.
    fn character(&mut self) -> Result<char, String> {
        let c = self.next()?;
        if c != '\\' {
            return Ok(c);
        }
        let octal = self.0.bytes().take(3).take_while(|byte| (b'0'..b'8').contains(byte)).count();
        let code = if octal > 1 || self.0.starts_with('0') {
            u32::from_str_radix(self.take(octal), 8).ok()
        } else if self.eat("x{") {
            self.until("}").and_then(|digits| u32::from_str_radix(digits, 16).ok())
        } else if self.eat("x") {
            let (high, low) = (self.next()?.to_digit(16), self.next()?.to_digit(16));
            high.zip(low).map(|(high, low)| high << 4 | low)
        } else {
            match self.next()? {
                'a' => Some(7),
                't' => Some(9),
                'n' => Some(10),
                'v' => Some(11),
                'f' => Some(12),
                'r' => Some(13),
                c => (c.is_ascii() && !c.is_ascii_alphanumeric()).then_some(c.into()),
            }
        };
        code.and_then(char::from_u32).ok_or_else(|| "an unknown escape, or a back-reference".into())
    }
}
