//! Lets an operator ask the GPU receivers to free the profiling counters, or to close the driver.
//! Each request is a lease, so the request of a program that has died expires by itself.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

const MAX_LEASES: usize = 64;
/// How long to wait for the receivers to carry out a request. Loading a driver is the slow part.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// What a lease takes away from the receivers: the profiling counters, or the whole driver.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Resource {
    Profiling,
    Driver,
}

#[derive(Clone)]
struct Lease {
    resource: Resource,
    holder: String,
    until: Instant,
}

/// The leases that have been granted, including some that may have expired.
#[derive(Clone, Default)]
struct Leases {
    leases: Vec<Lease>,
    resumes: u64,
    /// A number that increases with each change, to match the receivers' replies to requests.
    revision: u64,
}

/// What the unexpired leases require of the receivers at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct LeaseState {
    pub paused: bool,
    pub released: bool,
    /// The number of `resume` commands that named no holder. Such a command also undoes a pause
    /// that has no lease, such as a pause left in a DCGM host engine by an earlier process.
    pub resumes: u64,
    revision: u64,
}

/// A receiver's reply to a request: for each resource, what the receiver did or why it failed.
#[derive(Clone, Debug)]
pub(crate) struct Reply {
    pub profiling: Result<&'static str, String>,
    pub driver: Result<&'static str, String>,
}

/// A receiver's latest reply, with the revision of the leases that the reply is to.
type LastReply = Option<(u64, Reply)>;

/// The leases of one engine.
#[derive(Default)]
pub struct Control {
    state: watch::Sender<Leases>,
    receivers: Mutex<Vec<(String, watch::Receiver<LastReply>)>>,
}

impl Control {
    /// Grants or renews a lease, and waits until every receiver has freed the resource. Both the
    /// success and the error are text for the operator.
    pub async fn take(
        &self,
        resource: Resource,
        holder: &str,
        length: Duration,
    ) -> Result<String, String> {
        let now = Instant::now();
        let mut granted = false;
        let revision = self.change_leases(|state| {
            state.leases.retain(|lease| {
                let is_renewed = lease.resource == resource && lease.holder == holder;
                lease.until > now && !is_renewed
            });
            granted = state.leases.len() < MAX_LEASES;
            if granted {
                state.leases.push(Lease { resource, holder: holder.into(), until: now + length });
            }
        });
        if !granted {
            return Err(format!("there are {MAX_LEASES} leases already; `resume` ends them"));
        }
        let outcome = self.wait_for_replies(resource, revision).await;
        if outcome.is_err() {
            self.end(resource, Some(holder));
        }
        outcome
    }

    /// Ends one holder's lease, or every lease on `resource`, and waits for the receivers.
    pub async fn give_back(
        &self,
        resource: Resource,
        holder: Option<&str>,
    ) -> Result<String, String> {
        self.wait_for_replies(resource, self.end(resource, holder)).await
    }

    fn end(&self, resource: Resource, holder: Option<&str>) -> u64 {
        self.change_leases(|state| {
            state.leases.retain(|lease| {
                lease.resource != resource || holder.is_some_and(|holder| holder != lease.holder)
            });
            if resource == Resource::Profiling && holder.is_none() {
                state.resumes += 1;
            }
        })
    }

    fn change_leases(&self, change: impl FnOnce(&mut Leases)) -> u64 {
        let mut revision = 0;
        self.state.send_modify(|state| {
            change(state);
            state.revision += 1;
            revision = state.revision;
        });
        revision
    }

    async fn wait_for_replies(&self, resource: Resource, revision: u64) -> Result<String, String> {
        let receivers = {
            // Forget the receivers that a reload has stopped.
            let mut receivers = self.receivers.lock();
            receivers.retain(|(_, replies)| replies.has_changed().is_ok());
            receivers.clone()
        };
        if receivers.is_empty() {
            return Err("this gpupipe reads no GPU: it has no nvml, dcgm or amd receiver".into());
        }
        let deadline = Instant::now() + REPLY_TIMEOUT;
        let mut lines = Vec::new();
        for (name, mut replies) in receivers {
            let replied =
                replies.wait_for(|last| last.as_ref().is_some_and(|(to, _)| *to >= revision));
            let reply = tokio::time::timeout_at(deadline, replied).await.ok().and_then(Result::ok);
            let outcome = match (reply.and_then(|reply| reply.clone()), resource) {
                (None, _) => Err("it does not answer".into()),
                (Some((_, reply)), Resource::Profiling) => reply.profiling,
                (Some((_, reply)), Resource::Driver) => reply.driver,
            };
            let done = outcome.map_err(|cause| format!("receiver `{name}`: {cause}"))?;
            lines.push(format!("receiver `{name}`: {done}"));
        }
        Ok(lines.join("\n"))
    }

    /// Registers a GPU receiver, in place of any earlier receiver with the same name.
    pub(crate) fn join(&self, name: &str) -> ControlHandle {
        let (replies, listener) = watch::channel(None);
        let mut receivers = self.receivers.lock();
        receivers.retain(|(known, _)| known != name);
        receivers.push((name.into(), listener));
        ControlHandle { state: self.state.subscribe(), replies, next_expiry: None }
    }
}

/// A receiver's end of the [`Control`].
pub(crate) struct ControlHandle {
    state: watch::Receiver<Leases>,
    replies: watch::Sender<LastReply>,
    /// The time at which the first of the current leases expires.
    next_expiry: Option<Instant>,
}

impl ControlHandle {
    pub(crate) fn leases(&mut self) -> LeaseState {
        let state = self.state.borrow_and_update();
        let now = Instant::now();
        let live = || state.leases.iter().filter(|lease| lease.until > now);
        self.next_expiry = live().map(|lease| lease.until).min();
        LeaseState {
            paused: live().any(|lease| lease.resource == Resource::Profiling),
            released: live().any(|lease| lease.resource == Resource::Driver),
            resumes: state.resumes,
            revision: state.revision,
        }
    }

    pub(crate) fn reply(&self, leases: LeaseState, reply: Reply) {
        self.replies.send_replace(Some((leases.revision, reply)));
    }

    /// Completes when a lease has been granted, has been ended or has expired.
    pub(crate) async fn changed(&mut self) {
        let expiry = async {
            match self.next_expiry {
                Some(instant) => tokio::time::sleep_until(instant).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            Ok(()) = self.state.changed() => {}
            () = expiry => {}
        }
    }
}
