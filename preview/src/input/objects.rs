//! Cuts a recording into its JSON objects, without parsing them.

use std::io::{self, BufRead, Read};

/// How a one-line OTLP request begins. Such a line ends the previous object, even if that object
/// was cut short.
const REQUEST_PREFIXES: [&[u8]; 2] = [b"{\"resourceMetrics\"", b"{\"resource_metrics\""];

/// The text of one JSON object in a recording.
#[derive(Clone, Debug, PartialEq)]
pub struct JsonObject {
    /// The number of the line on which the object begins, counting from 1.
    pub first_line: usize,
    /// The object's text. It is incomplete if the recording was cut short there.
    pub text: Vec<u8>,
}

/// Reads the top-level JSON objects of a text, one at a time.
pub(crate) struct ObjectReader<R> {
    text: R,
    /// The size limit of one object.
    max_bytes: u64,
    line: Vec<u8>,
    line_number: usize,
    /// How many bytes of `line` have been consumed.
    consumed: usize,
}

/// Scans one line of an object, and returns the offset just past the object's closing brace if the
/// line has it. `depth` carries the nesting from line to line; no JSON string spans two lines.
fn end_of_object(line: &[u8], depth: &mut usize) -> Option<usize> {
    let mut in_string = false;
    let mut is_escaped = false;
    for (offset, byte) in line.iter().enumerate() {
        if is_escaped {
            is_escaped = false;
            continue;
        }
        match byte {
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b'{' if !in_string => *depth += 1,
            b'}' if !in_string && *depth <= 1 => return Some(offset + 1),
            b'}' if !in_string => *depth -= 1,
            _ => {}
        }
    }
    None
}

/// Whether a byte may come between objects, which can be in an array, as `jq --slurp` writes them.
fn is_separator(byte: u8) -> bool {
    byte.is_ascii_whitespace() || b"[,]".contains(&byte)
}

impl<R: BufRead> ObjectReader<R> {
    pub(crate) fn new(text: R, max_bytes: u64) -> Self {
        Self { text, max_bytes, line: Vec::new(), line_number: 0, consumed: 0 }
    }

    /// Reads the next object, or returns `None` at the end of the text. `on_skip` is called with the
    /// number of each line before the object that is left out.
    pub(crate) fn next(
        &mut self,
        mut on_skip: impl FnMut(usize),
    ) -> io::Result<Option<JsonObject>> {
        let mut text = Vec::new();
        let mut first_line = 0;
        let mut depth = 0;
        while self.consumed < self.line.len() || self.read_line(text.len())? {
            let rest = &self.line[self.consumed..];
            if text.is_empty() {
                let separators = rest.iter().take_while(|&&byte| is_separator(byte)).count();
                if separators > 0 {
                    self.consumed += separators;
                    continue;
                }
                if !rest.starts_with(b"{") {
                    on_skip(self.line_number);
                    self.consumed = self.line.len();
                    continue;
                }
                first_line = self.line_number;
            } else if REQUEST_PREFIXES.iter().any(|prefix| rest.starts_with(prefix)) {
                break;
            }
            let end = end_of_object(rest, &mut depth);
            let length = end.unwrap_or(rest.len());
            text.extend_from_slice(&rest[..length]);
            self.consumed += length;
            if end.is_some() {
                break;
            }
        }
        text.truncate(text.trim_ascii_end().len());
        if text.is_empty() {
            return Ok(None);
        }
        Ok(Some(JsonObject { first_line, text }))
    }

    /// Reads the next line, and returns false at the end of the text. Fails if the line and the
    /// `object_bytes` already read of the current object reach the size limit together.
    fn read_line(&mut self, object_bytes: usize) -> io::Result<bool> {
        self.line.clear();
        let bytes = (&mut self.text).take(self.max_bytes).read_until(b'\n', &mut self.line)?;
        self.line_number += 1;
        self.consumed = 0;
        if (object_bytes + bytes) as u64 >= self.max_bytes {
            return Err(io::Error::other(format!(
                "the request at line {} is over {} GiB",
                self.line_number,
                self.max_bytes >> 30
            )));
        }
        Ok(bytes > 0)
    }
}
