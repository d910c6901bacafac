//! Takes one queue's requests to the members that own their keys now.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use gpupipe_net::http::Url;
use gpupipe_wire::compress::Compression;
use gpupipe_wire::{Chunk, DecodeError};
use parking_lot::Mutex;

use super::members::{Members, owner};
use crate::delivery::{Outcome, Transport};
use crate::shard_key::{Request, ShardKey};

/// What an exporter's queues have in common.
pub(super) struct Routes {
    pub key: ShardKey,
    pub compression: Compression,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub members: Arc<Members>,
    /// The members by which points were put in the queues. Empty if that is not known.
    pub layout: Vec<u64>,
}

impl State {
    /// Whether each queue holds just what its own member owns.
    pub(super) fn is_laid_out(&self) -> bool {
        !self.layout.is_empty() && self.layout.iter().eq(self.members.keys())
    }
}

/// Gives the way to one member.
pub(crate) type Dial<T> = Arc<dyn Fn(&Url) -> T + Send + Sync>;

pub(super) struct Router<T> {
    routes: Arc<Routes>,
    shard: Option<u64>,
    dial: Dial<T>,
    /// A request that some members have yet to take, their part of it, and its points that were
    /// rejected. The others must not get theirs again.
    unfinished: Option<(Bytes, Vec<u8>, u64)>,
}

impl<T: Transport> Router<T> {
    pub(super) fn new(routes: Arc<Routes>, shard: Option<u64>, dial: Dial<T>) -> Self {
        Self { routes, shard, dial, unfinished: None }
    }

    /// Sends each member its part of `plain`.
    async fn scatter(&mut self, plain: &[u8], members: &Members) -> Result<Scattered, DecodeError> {
        let request = Request::decode(plain)?;
        let parts = self.routes.key.divide(&request, |key| owner(&key, members.keys().copied()));
        let (dial, compression) = (&self.dial, self.routes.compression);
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
                        // A probe might reach another member, and so blame the data for an outage.
                        Outcome::Failed(cause) => Outcome::retry(cause),
                        other => other,
                    });
                }
            }
        }
        Ok(all)
    }
}

#[derive(Default)]
struct Scattered {
    /// The parts that must go again, and why the last of them did not arrive.
    rest: Vec<u8>,
    failure: Option<Outcome>,
    rejected: u64,
    message: String,
}

impl Scattered {
    fn reject(&mut self, points: u64, message: String) {
        (self.rejected, self.message) = (self.rejected + points, message);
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
        let own = self.shard.and_then(|id| members.get(&id)).filter(|_| is_laid_out);
        let (plain, rejected) = match (self.unfinished.take().filter(|last| last.0 == body), own) {
            (Some((_, rest, rejected)), _) => (Ok(rest.into()), rejected),
            (None, Some(url)) => return send_to((self.dial)(url), &body).await,
            (None, None) => (self.routes.compression.decompress(body.clone()), 0),
        };
        let scattered = match plain {
            Ok(plain) => self.scatter(&plain, &members).await,
            Err(error) => Err(error),
        };
        match scattered {
            Ok(Scattered { rest, failure: Some(failure), rejected: more, .. }) => {
                self.unfinished = Some((body, rest, rejected + more));
                failure
            }
            Ok(Scattered { rejected: more, message, .. }) => {
                Outcome::Accepted { rejected: rejected + more, message }
            }
            Err(error) => Outcome::Rejected(format!("it cannot be divided: {error}")),
        }
    }
}
