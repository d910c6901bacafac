//! What a listener allows its connections, and the account of those that it turns away.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const MAX_CONNECTIONS: u64 = 16_384;
/// A listener may use this part of the process's open files. The rest is for the other listeners,
/// the exporters and the disk.
const FILE_SHARE: u64 = 4;

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// From the handshake to the end of the first request's headers.
pub(super) const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// For a client to read an answer and send the next headers. It is above the time for which common
/// clients keep an idle connection, so that they close it first.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(330);
/// For the last answers to leave a connection that is being closed.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// For the whole of a connection that is only told why it is refused.
pub(super) const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);

/// HTTP/1.1's buffer, which must hold a request's headers; and HTTP/2's largest frame.
pub(super) const BUFFER_BYTES: usize = 64 << 10;
pub(super) const HTTP2_HEADER_BYTES: u32 = 32 << 10;
pub(super) const HTTP2_STREAMS: u32 = 128;
/// What an HTTP/2 client may send ahead of being read, on all of its streams together.
pub(super) const HTTP2_WINDOW_BYTES: u32 = 1 << 20;

/// How many connections a listener takes. The usual soft limit on open files is only 1,024, so it
/// is first raised as far as is useful and allowed.
pub(super) fn max_connections() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(2 * FILE_SHARE * MAX_CONNECTIONS);
    let mut files = current.unwrap_or(u64::MAX);
    if files < wanted
        && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok()
    {
        files = wanted;
    }
    (files / FILE_SHARE).min(MAX_CONNECTIONS) as usize
}

/// The reason for which a connection is turned away.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Limit,
    Tls,
    Slow,
    Headers,
}

/// Counts the connections that a listener turns away, and now and then logs one for each reason.
pub(super) struct Refusals {
    name: String,
    by_reason: [(Counter, Throttle); 4],
}

impl Refusals {
    pub(super) fn new(meter: &Meter) -> Self {
        let help = "Connections that a listener turned away, by reason.";
        let by_reason = ["limit", "tls", "slow", "headers"].map(|reason| {
            let labels = [("reason", reason)];
            (meter.counter("gpupipe_connections_refused_total", help, &labels), Throttle::default())
        });
        Self { name: meter.name().into(), by_reason }
    }

    pub(super) fn add(&self, reason: Reason, peer: SocketAddr, cause: impl Display) {
        let (count, log) = &self.by_reason[reason as usize];
        if log.allows() {
            tracing::warn!("`{}`: refused a connection from {}: {cause}", self.name, peer.ip());
        }
        count.add(1);
    }
}
