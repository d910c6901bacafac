//! OTLP JSON, a request at a time: one a line, or spread over many. A broken one costs only itself.

use std::io::{BufRead, Read};

use gpupipe_pipeline::model::Batch;
use gpupipe_pipeline::store::Store;
use gpupipe_wire::otlp;

use super::open::{Input, MAX_BYTES, Progress, no_samples, unreadable};
use crate::Failure;
use crate::terminal::counted;

/// How a request on one line begins. The one before it is over, whether or not it was complete.
const OPENINGS: [&[u8]; 2] = [b"{\"resourceMetrics\"", b"{\"resource_metrics\""];

pub(super) struct Recording {
    input: Input,
    /// The line at hand, its number, and how much of it has been used.
    line: Vec<u8>,
    number: usize,
    used: usize,
    has_samples: bool,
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

impl Recording {
    pub(super) fn new(input: Input) -> Self {
        Self { input, line: Vec::new(), number: 0, used: 0, has_samples: false }
    }

    /// The next request that has points.
    pub(super) fn next(
        &mut self,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<Option<Batch>, Failure> {
        while let Some((line, json)) = self.next_object(progress)? {
            let (name, mut batch) = (&self.input.name, Batch::default());
            let read = otlp::json::to_protobuf(&json).and_then(|request| {
                Ok(otlp::decode(&request, &mut batch)?.intern(&mut batch, store))
            });
            match read {
                Ok(lost) if lost.total() > 0 => {
                    let (points, cause) = (counted(lost.total(), "point"), lost.example());
                    progress.note(format_args!("{name}: skipped {points} of line {line}: {cause}"));
                }
                Ok(_) if batch.is_empty() => progress.skip(name, line, "it holds no metrics"),
                Ok(_) => {}
                Err(cause) => {
                    batch.clear();
                    // The parser counts lines from the start of the request.
                    let (cause, is_long) = (cause.to_string(), json.trim_ascii().contains(&b'\n'));
                    match is_long {
                        true => progress.skip(
                            name,
                            line,
                            format_args!("in the request that begins there: {cause}"),
                        ),
                        false => progress.skip(
                            name,
                            line,
                            cause.replace(" at line 1 column ", " at column "),
                        ),
                    }
                }
            }
            if !batch.is_empty() {
                self.has_samples = true;
                return Ok(Some(batch));
            }
        }
        if self.has_samples { Ok(None) } else { Err(no_samples(&self.input.name)) }
    }

    /// The text of the next object, which may be cut short, and the line on which it begins.
    fn next_object(&mut self, progress: &Progress) -> Result<Option<(usize, Vec<u8>)>, Failure> {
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
                    progress.skip(&self.input.name, self.number, "it is not a JSON object");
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
    fn read_line(&mut self, held: usize) -> Result<bool, Failure> {
        let Self { input: Input { name, text, .. }, line, number, .. } = self;
        line.clear();
        let read = text.take(MAX_BYTES).read_until(b'\n', line);
        let bytes = read.map_err(|cause| unreadable(name, cause))?;
        (*number, self.used) = (*number + 1, 0);
        if (held + bytes) as u64 >= MAX_BYTES {
            return Err(unreadable(
                name,
                format_args!("the request at line {number} is over 1 GiB"),
            ));
        }
        Ok(bytes > 0)
    }
}
