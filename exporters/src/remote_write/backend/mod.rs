//! The transport to a remote-write backend.
//!
//! A Prometheus with native histograms switched off always answers 500 to them. So a request that
//! keeps getting 500 is sent in two parts: first the samples, then the native histograms.

mod negotiator;
mod version;

use bytes::Bytes;
use gpupipe_net::http::{Client, Url};
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::Compression::Snappy;
use gpupipe_wire::remote_write::{self, Extras, RemoteWriteEncoder, Split};
use gpupipe_wire::translate::Options;
use negotiator::Negotiator;
use tracing::Span;
pub(super) use version::Version;

use crate::delivery::{Outcome, Transport};

/// After this many 500 responses in a row, native histograms are suspected as the cause.
const SUSPECT_NATIVE_AFTER: u32 = 3;

/// The config keys that choose what is sent besides samples. `None` means the version's default.
#[derive(Clone, Copy)]
pub(super) struct Content {
    pub version: Version,
    pub metadata: Option<bool>,
    pub exemplars: Option<bool>,
    pub native_histograms: Option<bool>,
}

pub(super) fn encoder(content: Content, options: Options) -> Box<dyn Encoder> {
    // By default, metadata, exemplars and native histograms are sent only under remote write 2.0,
    // because the 1.0 specification has none of them.
    let for_v2 = content.version == Version::Two;
    let extras = Extras {
        for_v2,
        metadata: content.metadata.unwrap_or(for_v2),
        exemplars: content.exemplars.unwrap_or(for_v2),
        native_histograms: content.native_histograms.unwrap_or(for_v2),
    };
    Box::new(RemoteWriteEncoder::with_extras(options, extras))
}

/// A request that is split into its native histograms and everything else.
struct Parts {
    /// Everything but the native histograms, or `None` if the request has no other samples.
    rest: Option<Bytes>,
    native: Bytes,
    histograms: u64,
}

impl Parts {
    /// Splits a request. Returns `None` if it has no native histograms.
    fn of(body: &Bytes) -> Option<Self> {
        let split = remote_write::split_native(&Snappy.decompress(body.clone()).ok()?).ok();
        let Split { mut native, histograms, mut rest, has_samples } =
            split.filter(|split| split.histograms > 0)?;
        let pack = |plain| Snappy.body(plain).ok().map(Bytes::from);
        // If the request has no ordinary samples, send its metadata together with the native
        // histograms. A backend that accepted a request of metadata alone would not have shown that
        // it can store samples.
        let rest = if has_samples {
            Some(pack(rest)?)
        } else {
            native.append(&mut rest);
            None
        };
        Some(Self { rest, native: pack(native)?, histograms })
    }
}

/// A request whose samples have been delivered, and whose native histograms are still to be sent.
struct HalfDone {
    body: Bytes,
    /// The samples that the backend rejected.
    rejected: u64,
}

pub(super) struct Backend {
    negotiator: Negotiator,
    /// The number of 500 responses in a row.
    failures: u32,
    /// Whether the backend has failed on native histograms while it accepted samples, and has
    /// accepted no native histogram since.
    refuses_native: bool,
    /// The request whose samples must not be sent again when it is retried.
    half_done: Option<HalfDone>,
}

impl Backend {
    /// Creates the transport to the backend at `url`. `span` is the exporter's log span.
    pub(super) fn new(client: Client, url: Url, content: Content, span: Span) -> Self {
        let negotiator = Negotiator::new(client, url, content.version, span);
        Self { negotiator, failures: 0, refuses_native: false, half_done: None }
    }

    /// Sends a request's samples, and then its native histograms in a second request.
    async fn send_apart(&mut self, body: Bytes, parts: Parts) -> Outcome {
        let mut lost = 0;
        let mut message = String::new();
        // Tracks whether a 500 response can be blamed on the native histograms. It can if the
        // backend is already known to refuse them, or accepts this request's samples. Otherwise the
        // 500 could equally be an outage.
        let mut is_proved = self.refuses_native;
        if let Some(done) = self.half_done.take_if(|done| done.body == body) {
            lost = done.rejected;
        } else if let Some(rest) = &parts.rest {
            match self.negotiator.send(rest.clone()).await.outcome {
                Outcome::Accepted { rejected, message: cause } => {
                    lost = rejected;
                    message = cause;
                    is_proved = true;
                }
                other => return other,
            }
        }
        let reply = self.negotiator.send(parts.native).await;
        let rejected = match (reply.outcome, reply.internal_error) {
            (Outcome::Accepted { rejected, message: cause }, _) => {
                self.refuses_native = false;
                if rejected > 0 {
                    message = cause;
                }
                rejected
            }
            (_, Some(cause)) if is_proved || cause.contains("histogram") => {
                self.refuses_native = true;
                message = format!(
                    "the backend fails on native histograms ({cause}); switch them on there, or \
                     set native_histograms = false"
                );
                parts.histograms
            }
            (Outcome::Rejected(cause) | Outcome::TooLarge(cause), _) if parts.rest.is_some() => {
                message = cause;
                parts.histograms
            }
            (outcome, _) => {
                if parts.rest.is_some() {
                    self.half_done = Some(HalfDone { body, rejected: lost });
                }
                return outcome;
            }
        };
        self.failures = 0;
        Outcome::Accepted { rejected: lost + rejected, message }
    }
}

impl Transport for Backend {
    async fn send(&mut self, body: Bytes) -> Outcome {
        let is_begun = self.half_done.as_ref().is_some_and(|done| done.body == body);
        if (self.failures >= SUSPECT_NATIVE_AFTER || self.refuses_native || is_begun)
            && let Some(parts) = Parts::of(&body)
        {
            return self.send_apart(body, parts).await;
        }
        let reply = self.negotiator.send(body).await;
        let is_internal_error = reply.internal_error.is_some();
        self.failures = if is_internal_error { self.failures.saturating_add(1) } else { 0 };
        reply.outcome
    }
}
