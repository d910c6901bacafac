//! Reads a recording in OTLP JSON, one request at a time.
//!
//! A request may take one line or many. A broken request is reported and skipped.

use std::io::BufRead;

use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_terminal::{Failure, counted};
use gpupipe_wire::otlp;

use super::objects::{JsonObject, ObjectReader};
use super::open::{Input, MAX_BYTES, no_samples, unreadable};
use super::progress::Progress;

/// An input of OTLP requests in JSON, as the `file` exporter writes them.
pub(super) struct Recording {
    name: String,
    objects: ObjectReader<Box<dyn BufRead>>,
    has_samples: bool,
}

impl Recording {
    pub(super) fn new(input: Input) -> Self {
        let objects = ObjectReader::new(input.text, MAX_BYTES);
        Self { name: input.name, objects, has_samples: false }
    }

    /// Reads the next request that has points, or returns `None` at the end. A recording that ends
    /// without having had any point is an error.
    pub(super) fn next(
        &mut self,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<Option<Batch>, Failure> {
        let name = &self.name;
        let on_skip = |line| progress.skip_line(name, line, "it is not a JSON object");
        while let Some(object) =
            self.objects.next(on_skip).map_err(|cause| unreadable(name, cause))?
        {
            let batch = decode(name, &object, store, progress);
            if !batch.is_empty() {
                self.has_samples = true;
                return Ok(Some(batch));
            }
        }
        if !self.has_samples {
            return Err(no_samples(name));
        }
        Ok(None)
    }
}

/// Decodes one request of the input `name`, and reports whatever is left out. A broken request
/// gives an empty batch.
fn decode(name: &str, object: &JsonObject, store: &mut Store, progress: &Progress) -> Batch {
    let line = object.first_line;
    let mut batch = Batch::default();
    let decoded = otlp::json::to_protobuf(&object.text)
        .and_then(|request| Ok(otlp::decode(&request, &mut batch)?.intern(&mut batch, store)));
    match decoded {
        Ok(rejected) if rejected.total() > 0 => {
            let points = counted(rejected.total(), "point");
            let cause = rejected.example();
            progress.note(format_args!("{name}: skipped {points} of line {line}: {cause}"));
        }
        Ok(_) if batch.is_empty() => progress.skip_line(name, line, "it holds no metrics"),
        Ok(_) => {}
        Err(cause) => {
            batch.clear();
            // The JSON parser counts lines from the start of the request, and not of the file.
            let cause = if object.text.trim_ascii().contains(&b'\n') {
                format!("in the request that begins there: {cause}")
            } else {
                cause.to_string().replace(" at line 1 column ", " at column ")
            };
            progress.skip_line(name, line, cause);
        }
    }
    batch
}
