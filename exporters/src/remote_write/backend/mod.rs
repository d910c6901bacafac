//! What is sent to a remote-write backend.
//!
//! A Prometheus that has native histograms switched off answers 500 to them, for ever. So a request
//! that keeps failing so is sent in two parts, and the samples go first.

mod negotiator;

use bytes::Bytes;
use gpupipe_net::http::{Client, Url};
use gpupipe_wire::Encoder;
use gpupipe_wire::compress::Compression::Snappy;
use gpupipe_wire::remote_write::{self, Extras, RemoteWriteEncoder, Split};
use gpupipe_wire::translate::Options;
use negotiator::Negotiator;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::delivery::{Outcome, Transport};

/// Answers of 500 in a row, after which native histograms are suspected.
const SUSPECT_NATIVE_AFTER: u32 = 3;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema, Serialize)]
#[schemars(inline)]
pub(super) enum Version {
    #[default]
    #[serde(rename = "1.0")]
    One,
    #[serde(rename = "2.0")]
    Two,
}

/// The keys that choose what is sent beside samples. `None` is the version's default.
#[derive(Clone, Copy)]
pub(super) struct Content {
    pub version: Version,
    pub metadata: Option<bool>,
    pub exemplars: Option<bool>,
    pub native_histograms: Option<bool>,
}

pub(super) fn encoder(content: Content, options: Options) -> Box<dyn Encoder> {
    // All three are outside the 1.0 specification.
    let for_v2 = content.version == Version::Two;
    let extras = Extras {
        for_v2,
        metadata: content.metadata.unwrap_or(for_v2),
        exemplars: content.exemplars.unwrap_or(for_v2),
        native_histograms: content.native_histograms.unwrap_or(for_v2),
    };
    Box::new(RemoteWriteEncoder::with_extras(options, extras))
}

/// A request in two bodies.
struct Parts {
    /// `None` if there are only native histograms.
    rest: Option<Bytes>,
    native: Bytes,
    histograms: u64,
}

impl Parts {
    /// `None` if `body` has no native histograms.
    fn of(body: &Bytes) -> Option<Self> {
        let split = remote_write::split_native(&Snappy.decompress(body.clone()).ok()?).ok();
        let Split { mut native, histograms, mut rest, has_samples } =
            split.filter(|split| split.histograms > 0)?;
        let pack = |plain| Snappy.body(plain).ok().map(Bytes::from);
        // That metadata alone is taken would prove nothing.
        let rest = if has_samples {
            Some(pack(rest)?)
        } else {
            native.append(&mut rest);
            None
        };
        Some(Self { rest, native: pack(native)?, histograms })
    }
}

pub(super) struct Backend {
    negotiator: Negotiator,
    /// Answers of 500 in a row.
    failures: u32,
    /// It has failed on native histograms while it took samples, and has taken none since.
    refuses_native: bool,
    /// A body whose samples are delivered, but for this many, and must not be sent again.
    half_done: Option<(Bytes, u64)>,
}

impl Backend {
    /// `name` is the exporter's, for the log.
    pub(super) fn new(client: Client, url: Url, content: Content, name: &str) -> Self {
        let negotiator = Negotiator::new(client, url, content.version, name);
        Self { negotiator, failures: 0, refuses_native: false, half_done: None }
    }

    async fn send_apart(&mut self, body: Bytes, parts: Parts) -> Outcome {
        let done = self.half_done.take_if(|(done, _)| *done == body).map(|(_, lost)| lost);
        let (lost, mut message) = match (done, &parts.rest) {
            (None, Some(rest)) => match self.negotiator.send(rest.clone()).await.outcome {
                Outcome::Accepted { rejected, message } => (rejected, message),
                other => return other,
            },
            _ => (done.unwrap_or(0), String::new()),
        };
        let reply = self.negotiator.send(parts.native).await;
        // Without samples that were taken just now, a 500 could as well be an outage.
        let is_proved = parts.rest.is_some() && done.is_none() || self.refuses_native;
        let rejected = match (reply.outcome, reply.internal_error) {
            (Outcome::Accepted { rejected, message: own }, _) => {
                self.refuses_native = false;
                message = if rejected > 0 { own } else { message };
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
                    self.half_done = Some((body, lost));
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
        let is_begun = self.half_done.as_ref().is_some_and(|(done, _)| *done == body);
        if (self.failures >= SUSPECT_NATIVE_AFTER || self.refuses_native || is_begun)
            && let Some(parts) = Parts::of(&body)
        {
            return self.send_apart(body, parts).await;
        }
        let reply = self.negotiator.send(body).await;
        self.failures = reply.internal_error.map_or(0, |_| self.failures.saturating_add(1));
        reply.outcome
    }
}
