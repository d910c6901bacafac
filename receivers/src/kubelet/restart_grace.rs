//! Decides whether to trust the kubelet's list of pods.
//!
//! A kubelet that has just started answers before it knows its pods. Trusting such a list would end
//! every GPU allocation on the node, and then begin each one again.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::pod_resources::Pod;

/// How long a restarted kubelet's list of pods takes to fill.
const FILL_TIME: Duration = Duration::from_secs(5);
/// How long after a restart an empty list is still not trusted. A kubelet that cannot reach the API
/// server lists nothing for much longer than [`FILL_TIME`].
const EMPTY_LIST_GRACE: Duration = Duration::from_secs(300);

/// Whether one of the kubelet's lists of pods can be trusted to be complete.
#[derive(Debug, PartialEq)]
pub(super) enum ListStatus {
    /// The list can be used.
    Trusted,
    /// The list lacks pods, and may still be filling. Ask again later.
    Filling,
    /// The kubelet still does not know its pods, after more time than a start takes.
    Incomplete,
}

/// Identifies one socket file. Each kubelet process creates a new file, so a change shows a
/// restart.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct SocketId {
    inode: u64,
    modified_seconds: i64,
    modified_nanos: i64,
}

impl SocketId {
    /// Identifies the socket at `path`. A socket that cannot be examined gets the default id.
    pub(super) fn of(path: &Path) -> Self {
        let Ok(metadata) = path.metadata() else { return Self::default() };
        Self {
            inode: metadata.ino(),
            modified_seconds: metadata.mtime(),
            modified_nanos: metadata.mtime_nsec(),
        }
    }
}

/// Detects restarts of the kubelet, and gives a restarted kubelet time to learn its pods.
#[derive(Default)]
pub(super) struct RestartGrace {
    /// The namespace and name of each pod that had devices in the last trusted list.
    holders: Option<BTreeSet<(String, String)>>,
    /// The name of the pod that this agent runs in, if known.
    agent_pod: Option<String>,
    /// Whether any list had the agent's pod. If so, every complete list must have that pod.
    was_agent_listed: bool,
    socket: Option<SocketId>,
    /// Whether a request has failed since the last list.
    has_failed: bool,
    restarted: Option<Instant>,
    empty_since: Option<Instant>,
}

impl RestartGrace {
    pub(super) fn new(agent_pod: Option<String>) -> Self {
        Self { agent_pod, ..Self::default() }
    }

    /// Records a failed request, which makes the next list count as that of a restarted kubelet.
    pub(super) fn record_failure(&mut self) {
        self.has_failed = true;
    }

    /// Judges a list of `pods` that was read through `socket`. A list in which no expected pod is
    /// missing is always trusted.
    pub(super) fn check(&mut self, pods: &[Pod], socket: SocketId, now: Instant) -> ListStatus {
        let is_new_socket = self.socket.is_some_and(|known| known != socket);
        if self.has_failed || is_new_socket {
            self.restarted = Some(now);
        }
        self.socket = Some(socket);
        self.has_failed = false;
        if pods.is_empty() {
            self.empty_since.get_or_insert(now);
        } else {
            self.empty_since = None;
        }

        let is_agent_listed = pods.iter().any(|pod| Some(&pod.name) == self.agent_pod.as_ref());
        self.was_agent_listed |= is_agent_listed;
        let lacks_agent = self.was_agent_listed && !is_agent_listed;

        let holders = pods.iter().filter(|pod| pod.has_devices());
        let holders: BTreeSet<_> =
            holders.map(|pod| (pod.namespace.clone(), pod.name.clone())).collect();
        let lacks_holders = match &self.holders {
            Some(known) => !known.is_subset(&holders),
            None => pods.is_empty(),
        };

        let within = |since: Option<Instant>, limit| since.is_some_and(|since| now - since < limit);
        if lacks_agent || lacks_holders {
            if within(self.restarted, FILL_TIME) || within(self.empty_since, FILL_TIME) {
                return ListStatus::Filling;
            }
            if lacks_agent || (pods.is_empty() && within(self.restarted, EMPTY_LIST_GRACE)) {
                return ListStatus::Incomplete;
            }
        }
        if !within(self.restarted, FILL_TIME) {
            self.restarted = None;
        }
        self.holders = Some(holders);
        ListStatus::Trusted
    }
}

#[cfg(test)]
mod tests {
    use super::super::pod_resources::{Container, Devices};
    use super::ListStatus::{Filling, Incomplete, Trusted};
    use super::*;

    /// Checks the status of each list in a sequence. A step is the second, the socket's inode, a
    /// letter for each listed pod, and the expected status. Capitals have GPUs, and `z` is the
    /// agent.
    #[track_caller]
    fn check(steps: &[(u64, u64, &str, ListStatus)]) {
        let mut grace = RestartGrace::new(Some("z".into()));
        let start = Instant::now();
        for (second, inode, pods, expected) in steps {
            let pod = |name: char| {
                let devices =
                    if name.is_uppercase() { vec![Devices::default()] } else { Vec::new() };
                let containers = vec![Container { devices, ..Container::default() }];
                Pod { name: name.into(), containers, ..Pod::default() }
            };
            let pods: Vec<_> = pods.chars().map(pod).collect();
            let now = start + Duration::from_secs(*second);
            let socket = SocketId { inode: *inode, ..SocketId::default() };
            assert_eq!(grace.check(&pods, socket, now), *expected, "at {second}");
        }
    }

    #[test]
    fn a_missing_pod_is_trusted_to_be_gone_if_the_kubelet_has_not_restarted() {
        check(&[
            (0, 1, "ABx", Trusted),
            (1, 1, "Bx", Trusted),
            (2, 1, "x", Trusted),
            (3, 1, "", Trusted),
        ]);
        check(&[
            (0, 1, "A", Trusted),
            (1, 1, "", Filling),
            (5, 1, "", Filling),
            (6, 1, "", Trusted),
        ]);
    }

    #[test]
    fn a_new_kubelet_is_given_time_to_learn_its_pods() {
        check(&[
            (0, 1, "ABx", Trusted),
            (9, 2, "", Filling),
            (10, 2, "Ax", Filling),
            (11, 2, "ABx", Trusted),
        ]);
        check(&[(0, 1, "", Filling), (1, 1, "A", Trusted)]);
        // A kubelet that cannot reach the API server lists only its static pods.
        check(&[
            (0, 1, "Axz", Trusted),
            (9, 2, "x", Filling),
            (999, 2, "x", Incomplete),
            (1000, 2, "xz", Trusted),
        ]);
        check(&[(0, 1, "ABx", Trusted), (9, 2, "Ax", Filling), (14, 2, "Ax", Trusted)]);
        check(&[
            (0, 1, "A", Trusted),
            (9, 2, "", Filling),
            (20, 2, "", Incomplete),
            (309, 2, "", Trusted),
        ]);
    }
}
