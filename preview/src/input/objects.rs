//! Cuts a recording into its JSON objects. The fuzzer compiles this file too, so it imports only
//! from `std`.

use std::io::{self, BufRead, Read};

/// How a request on one line begins. The one before it is over, whether or not it was complete.
const OPENINGS: [&[u8]; 2] = [b"{\"resourceMetrics\"", b"{\"resource_metrics\""];

pub(crate) struct Objects<R> {
    text: R,
    max_bytes: u64,
    /// The line at hand, its number, and how much of it has been used.
    line: Vec<u8>,
    number: usize,
    used: usize,
}

/// Follows the braces of `text`, and says where the outermost closes. No string spans two lines.
fn end_of_object(text: &[u8], depth: &mut usize) -> Option<usize> {
    let (mut in_string, mut is_escaped) = (false, false);
    for (at, byte) in text.iter().enumerate() {
        match byte {
            _ if std::mem::take(&mut is_escaped) => {}
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b'{' if !in_string => *depth += 1,
            b'}' if !in_string && *depth <= 1 => return Some(at + 1),
            b'}' if !in_string => *depth -= 1,
            _ => {}
        }
    }
    None
}

impl<R: BufRead> Objects<R> {
    pub(crate) fn new(text: R, max_bytes: u64) -> Self {
        Self { text, max_bytes, line: Vec::new(), number: 0, used: 0 }
    }

    /// The text of the next object, which may be cut short, and the line on which it begins.
    /// `skip` is told each line that is left out on the way.
    pub(crate) fn next(
        &mut self,
        mut skip: impl FnMut(usize),
    ) -> io::Result<Option<(usize, Vec<u8>)>> {
        let (mut json, mut first_line, mut depth) = (Vec::new(), 0, 0);
        while self.used < self.line.len() || self.read_line(json.len())? {
            let rest = &self.line[self.used..];
            if json.is_empty() {
                // Requests may stand in a list, as `jq --slurp` leaves them.
                let is_filler = |byte: &u8| byte.is_ascii_whitespace() || b"[,]".contains(byte);
                if rest.first().is_some_and(is_filler) {
                    self.used += rest.iter().take_while(|byte| is_filler(byte)).count();
                    continue;
                } else if !rest.starts_with(b"{") {
                    skip(self.number);
                    self.used = self.line.len();
                    continue;
                }
                first_line = self.number;
            } else if OPENINGS.iter().any(|opening| rest.starts_with(opening)) {
                break;
            }
            let end = end_of_object(rest, &mut depth);
            json.extend_from_slice(&rest[..end.unwrap_or(rest.len())]);
            self.used += end.unwrap_or(rest.len());
            if end.is_some() {
                break;
            }
        }
        json.truncate(json.trim_ascii_end().len());
        Ok((!json.is_empty()).then_some((first_line, json)))
    }

    /// False at the end. `held` is the size of the request so far.
    fn read_line(&mut self, held: usize) -> io::Result<bool> {
        self.line.clear();
        let bytes = (&mut self.text).take(self.max_bytes).read_until(b'\n', &mut self.line)?;
        (self.number, self.used) = (self.number + 1, 0);
        if (held + bytes) as u64 >= self.max_bytes {
            let (number, limit) = (self.number, self.max_bytes >> 30);
            return Err(io::Error::other(format!(
                "the request at line {number} is over {limit} GiB"
            )));
        }
        Ok(bytes > 0)
    }
}
