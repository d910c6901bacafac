//! The limits on a listener's connections, and the count of the connections that are refused.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use gpupipe_pipeline::metrics::{Counter, Meter};
use gpupipe_pipeline::throttle::Throttle;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::Span;

const MAX_CONNECTIONS: u64 = 16_384;
/// One listener may use a quarter of the process's open files. The rest is for the other listeners,
/// the exporters and the disk.
const FILE_SHARE: u64 = 4;

pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time allowed from the handshake to the end of the first request's headers.
pub(super) const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The time allowed for a client to read a response and send its next headers. Common clients keep
/// an idle connection for less than this, so they close it first.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(330);
/// The time allowed for the last responses to leave a connection that is being closed.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// The lifetime of a connection that is served only to tell its client why it is refused.
pub(super) const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);

/// The size of the HTTP/1.1 buffer, which must hold a request's headers, and of an HTTP/2 frame.
pub(super) const BUFFER_BYTES: usize = 64 << 10;
pub(super) const HTTP2_HEADER_BYTES: u32 = 32 << 10;
pub(super) const HTTP2_STREAMS: u32 = 128;
/// The bytes that an HTTP/2 client may send ahead of the reader, on all of its streams together.
pub(super) const HTTP2_WINDOW_BYTES: u32 = 1 << 20;

/// The most connections that a listener serves at once. The usual soft limit on open files is only
/// 1,024, so this first raises that limit as far as is useful and allowed.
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

/// Why a connection is refused.
#[derive(Clone, Copy)]
pub(super) enum Reason {
    Limit,
    Tls,
    Slow,
    Headers,
}

/// Counts a listener's refused connections, and logs at most one a minute for each reason.
pub(super) struct Refusals {
    span: Span,
    by_reason: [(Counter, Throttle); 4],
}

impl Refusals {
    pub(super) fn new(meter: &Meter) -> Self {
        let help = "Connections that a listener turned away, by reason.";
        let by_reason = ["limit", "tls", "slow", "headers"].map(|reason| {
            let labels = [("reason", reason)];
            (meter.counter("gpupipe_connections_refused_total", help, &labels), Throttle::default())
        });
        Self { span: meter.span().clone(), by_reason }
    }

    pub(super) fn add(&self, reason: Reason, peer: SocketAddr, cause: impl Display) {
        let (count, log) = &self.by_reason[reason as usize];
        if log.allows() {
            tracing::warn!(parent: &self.span, "refused a connection from {}: {cause}", peer.ip());
        } else {
            tracing::debug!(parent: &self.span, %peer, %cause, "connection refused");
        }
        count.add(1);
    }
}
