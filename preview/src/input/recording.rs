//! OTLP JSON, a request at a time: one a line, or spread over many. A broken one costs only itself.

use std::io::BufRead;

use gpupipe_model::Batch;
use gpupipe_model::store::Store;
use gpupipe_terminal::Failure;
use gpupipe_terminal::counted;
use gpupipe_wire::otlp;

use super::objects::Objects;
use super::open::{Input, MAX_BYTES, Progress, no_samples, unreadable};

pub(super) struct Recording {
    name: String,
    objects: Objects<Box<dyn BufRead>>,
    has_samples: bool,
}

impl Recording {
    pub(super) fn new(input: Input) -> Self {
        Self { name: input.name, objects: Objects::new(input.text, MAX_BYTES), has_samples: false }
    }

    /// The next request that has points.
    pub(super) fn next(
        &mut self,
        store: &mut Store,
        progress: &Progress,
    ) -> Result<Option<Batch>, Failure> {
        let name = &self.name;
        let skip = |line| progress.skip(name, line, "it is not a JSON object");
        while let Some((line, json)) =
            self.objects.next(skip).map_err(|cause| unreadable(name, cause))?
        {
            let mut batch = Batch::default();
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
        if self.has_samples { Ok(None) } else { Err(no_samples(name)) }
    }
}
