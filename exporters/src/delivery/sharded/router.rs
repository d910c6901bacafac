//! Routes one queue's requests to the members that currently own their keys.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use gpupipe_net::http::Url;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::{Chunk, DecodeError};
use parking_lot::Mutex;

use super::members::{Members, owner};
use crate::delivery::outcome::Outcome;
use crate::delivery::transport::Transport;
use crate::shard_key::{Request, ShardKey};

/// The routing state that all queues of a sharded exporter share.
pub(super) struct Routes {
    pub key: ShardKey,
    pub compression: Compression,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub members: Arc<Members>,
    /// The members by which the queued points were assigned to queues. Empty if that is unknown.
    pub layout: Vec<u64>,
}

impl State {
    /// Whether each queue holds only keys that its own member owns.
    pub(super) fn is_laid_out(&self) -> bool {
        !self.layout.is_empty() && self.layout.iter().eq(self.members.keys())
    }
}

/// Creates the transport to one member.
pub(crate) type Dial<T> = Arc<dyn Fn(&Url) -> T + Send + Sync>;

/// The transport of one shard's queue. It sends a request straight to the shard's member, or, if
/// the members have changed since the points were queued, divides the request among its keys'
/// owners.
pub(super) struct Router<T> {
    routes: Arc<Routes>,
    shard: Option<u64>,
    dial: Dial<T>,
    unfinished: Option<Unfinished>,
}

/// A request that only some members have accepted. Those members must not get their parts again.
struct Unfinished {
    /// The whole request, to recognise its retry.
    body: Bytes,
    /// The uncompressed parts that are still to be delivered.
    rest: Vec<u8>,
    /// The points that members have rejected so far.
    rejected: u64,
}

impl<T: Transport> Router<T> {
    pub(super) fn new(routes: Arc<Routes>, shard: Option<u64>, dial: Dial<T>) -> Self {
        Self { routes, shard, dial, unfinished: None }
    }

    /// Divides the uncompressed request `plain` by key, and sends each member its part.
    async fn scatter(&mut self, plain: &[u8], members: &Members) -> Result<Scattered, DecodeError> {
        let request = Request::decode(plain)?;
        let parts = self.routes.key.divide(&request, |key| owner(&key, members.keys().copied()));
        let dial = &self.dial;
        let compression = self.routes.compression;
        let send = |(member, chunks): (Option<u64>, Vec<Chunk>)| async move {
            let points: u64 = chunks.iter().map(|chunk| chunk.points).sum();
            let plain: Vec<u8> = chunks.into_iter().flat_map(|chunk| chunk.bytes).collect();
            let outcome =
                match (member.and_then(|id| members.get(&id)), compression.body(plain.clone())) {
                    (Some(url), Ok(body)) => send_to(dial(url), &body).await,
                    (None, _) => Outcome::retry("DNS has named no endpoint yet"),
                    (_, Err(error)) => Outcome::Rejected(error.to_string()),
                };
            (plain, points, outcome)
        };
        let mut all = Scattered { rejected: request.lost, ..Scattered::default() };
        for (plain, points, outcome) in join_all(parts.into_iter().map(send)).await {
            match outcome {
                Outcome::Accepted { rejected: 0, .. } => {}
                Outcome::Accepted { rejected, message } => {
                    all.reject(rejected.min(points), message)
                }
                Outcome::Rejected(cause) => all.reject(points, cause),
                failure => {
                    all.rest.extend(plain);
                    all.failure = Some(match failure {
                        // Report a failure as a plain retry. After `Failed`, the lane would send a
                        // test request, which might reach a healthy member. The lane would then
                        // blame the data for another member's outage.
                        Outcome::Failed(cause) => Outcome::retry(cause),
                        other => other,
                    });
                }
            }
        }
        Ok(all)
    }
}

/// The combined result of sending each member its part of a request.
#[derive(Default)]
struct Scattered {
    /// The uncompressed parts that must be sent again.
    rest: Vec<u8>,
    /// The outcome of the last part that must be sent again.
    failure: Option<Outcome>,
    rejected: u64,
    message: String,
}

impl Scattered {
    fn reject(&mut self, points: u64, message: String) {
        self.rejected += points;
        self.message = message;
    }
}

async fn send_to(mut member: impl Transport, content: &[u8]) -> Outcome {
    let body = member.frame(|out| out.extend_from_slice(content));
    member.send(body.into()).await
}

impl<T: Transport> Transport for Router<T> {
    async fn send(&mut self, body: Bytes) -> Outcome {
        let (members, is_laid_out) = {
            let state = self.routes.state.lock();
            (state.members.clone(), state.is_laid_out())
        };
        let (plain, rejected) = match self.unfinished.take() {
            Some(last) if last.body == body => (Ok(last.rest.into()), last.rejected),
            _ => {
                if is_laid_out && let Some(url) = self.shard.and_then(|id| members.get(&id)) {
                    return send_to((self.dial)(url), &body).await;
                }
                (self.routes.compression.decompress(body.clone()), 0)
            }
        };
        let scattered = match plain {
            Ok(plain) => self.scatter(&plain, &members).await,
            Err(error) => Err(error),
        };
        match scattered {
            Ok(Scattered { rest, failure: Some(failure), rejected: more, .. }) => {
                self.unfinished = Some(Unfinished { body, rest, rejected: rejected + more });
                failure
            }
            Ok(Scattered { rejected: more, message, .. }) => {
                Outcome::Accepted { rejected: rejected + more, message }
            }
            Err(error) => Outcome::Rejected(format!("it cannot be divided: {error}")),
        }
    }
}
