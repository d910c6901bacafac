//! Batching, retry and the bounded queue, for every exporter that pushes.
//!
//! A batch is encoded under the engine's lock, where each chunk takes its place in the [`Queue`].
//! It is compressed after the lock and before the acknowledgement. The [`sender`] joins waiting
//! chunks into a request and has one request in flight, which keeps every series in order.

mod queue;
mod sender;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use gpupipe_pipeline::component::{Deferred, Exporter, StartError, Stop, Task};
use gpupipe_pipeline::config::{Period, Size};
use gpupipe_pipeline::ledger::Meter;
use gpupipe_pipeline::model::{Batch, Timestamp};
use gpupipe_pipeline::store::{SeriesId, Store};
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::{Compression, Part};
use gpupipe_wire::http::{Answer, header};
use http::StatusCode;
use queue::Queue;
use serde::Deserialize;

use crate::losses::Losses;

/// Chunks of one batch that may wait for compression. Beyond that they are compressed at once, so
/// that a huge batch is never all in memory uncompressed.
const MAX_DEFERRED: usize = 8;

/// What happens when a queue is full.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnFull {
    /// Push back on the receivers, and lose nothing that was acknowledged.
    #[default]
    Block,
    /// Drop and count the oldest data, and hold up no other exporter.
    DropOldest,
}

pub(crate) fn default_queue_size() -> Size {
    Size(128 << 20)
}

pub(crate) fn default_timeout() -> Period {
    Period::seconds(30)
}

/// What became of one attempt. The texts are for the log.
#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    /// It arrived, but for `rejected` points.
    Accepted { rejected: u64, message: String },
    /// The same request may yet succeed, not before `after`.
    Retry { after: Option<Duration>, cause: String },
    /// A smaller request may succeed.
    TooLarge(String),
    /// The backend will never take it.
    Rejected(String),
}

impl Outcome {
    pub(crate) const ACCEPTED: Self = Self::Accepted { rejected: 0, message: String::new() };

    pub(crate) fn retry(cause: impl ToString) -> Self {
        Self::Retry { after: None, cause: cause.to_string() }
    }

    /// For a success that is a web page. A proxy's login form answers so, having stored nothing.
    pub(crate) fn of_web_page(answer: &Answer) -> Option<Self> {
        let html = header(&answer.headers, http::header::CONTENT_TYPE).starts_with("text/html");
        (html && answer.status.is_success() && answer.body.trim_ascii_start().starts_with(b"<"))
            .then(|| Self::retry("a web page answered, not a backend. Check the URL and the login"))
    }

    /// For an HTTP status that is no success. The protocols differ in which are `retryable`.
    ///
    /// By the letter both drop data on a wrong token or address. Here it is kept, since an
    /// operator can fix those and the data was acknowledged.
    pub(crate) fn of_failure(answer: &Answer, retryable: bool) -> Self {
        let fixable = answer.status.is_redirection()
            || matches!(answer.status.as_u16(), 401 | 403 | 404 | 405 | 407 | 408 | 429);
        if answer.status == StatusCode::PAYLOAD_TOO_LARGE {
            Self::TooLarge(answer.summary())
        } else if retryable || fixable {
            let after = header(&answer.headers, http::header::RETRY_AFTER).trim();
            let date =
                || httpdate::parse_http_date(after).ok()?.duration_since(SystemTime::now()).ok();
            let after = after.parse().ok().map(Duration::from_secs).or_else(date);
            Self::Retry { after, cause: answer.summary() }
        } else {
            Self::Rejected(answer.summary())
        }
    }
}

/// The way to one backend.
pub(crate) trait Transport: Send + 'static {
    /// The body of a request, given a function that appends its content.
    fn frame(&self, content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        unframed(content)
    }

    /// Makes one attempt, within a time limit of its own.
    fn send(&mut self, body: Bytes) -> impl Future<Output = Outcome> + Send;
}

/// A body that is just its content.
pub(crate) fn unframed(content: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut body = Vec::new();
    content(&mut body);
    body
}

/// How chunks become the bytes of a request.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    /// Applied to each chunk before it is compressed.
    pub transcode: fn(Vec<u8>) -> io::Result<Vec<u8>>,
    pub compression: Compression,
}

impl Packing {
    pub(crate) fn compressed(compression: Compression) -> Self {
        Self { transcode: Ok, compression }
    }

    fn pack(self, chunk: Vec<u8>) -> io::Result<Part> {
        self.compression.compress((self.transcode)(chunk)?)
    }
}

/// An exporter made of an encoder and a transport. `C` opens the transport.
pub(crate) struct Delivery<C> {
    encoder: Box<dyn Encoder>,
    packing: Packing,
    connect: C,
    queue: Arc<Queue>,
    meter: Meter,
    losses: Losses,
}

impl<C> Delivery<C> {
    pub(crate) fn new(
        meter: &Meter,
        (max_queue_size, on_full): (Size, OnFull),
        encoder: Box<dyn Encoder>,
        packing: Packing,
        connect: C,
    ) -> Self {
        let queue = Queue::new(max_queue_size.0, on_full, meter);
        let (meter, losses) = (meter.clone(), Losses::new(meter));
        Self { encoder, packing, connect, queue, meter, losses }
    }
}

impl<C, T> Exporter for Delivery<C>
where
    C: FnMut() -> Result<T, StartError> + Send,
    T: Transport,
{
    fn start(&mut self, stop: Stop) -> Result<Task, StartError> {
        let (transport, compression) = ((self.connect)()?, self.packing.compression);
        let sender =
            sender::Sender::new(self.queue.clone(), transport, compression, &self.meter, stop);
        Ok(Box::pin(sender.run()))
    }

    fn has_room(&self) -> bool {
        self.queue.has_room()
    }

    fn write(&mut self, batch: &Batch, store: &Store, _: Timestamp) -> Option<Deferred> {
        let (packing, mut deferred) = (self.packing, Vec::new());
        let rejections = self.encoder.encode(batch, store, &mut |chunk| {
            let place = self.queue.reserve(chunk.points, chunk.bytes.len());
            let finish = move || place.fill(packing.pack(chunk.bytes));
            if deferred.len() < MAX_DEFERRED { deferred.push(finish) } else { finish() }
        });
        self.losses.add_all(&rejections);
        Some(Box::new(|| deferred.into_iter().for_each(|finish| finish())))
    }

    fn backlog(&self) -> u64 {
        self.queue.points()
    }

    fn sweep(&mut self, _: Timestamp) {
        self.encoder.sweep();
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.encoder.holds(keep);
    }
}
