//! A kubelet that has just started answers before it knows its pods. Believed, it would end every
//! allocation on the node and begin them again.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::pod_resources::Pod;

/// How long its list takes to fill.
const SETTLING: Duration = Duration::from_secs(5);
/// One that cannot reach the API server lists nothing for much longer.
const STARTING: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq)]
pub(super) enum Verdict {
    Believe,
    Wait,
    /// It does not know its pods, and has not for longer than a start takes.
    Lost,
}

#[derive(Default)]
pub(super) struct Doubt {
    /// The pods with devices in the last list that was believed.
    holders: Option<BTreeSet<(String, String)>>,
    /// The agent's own pod, and whether it has been listed. From then on it always must be.
    own: Option<(String, bool)>,
    /// Each kubelet makes a new one. Its inode, and when that was made.
    socket: Option<(u64, i64, i64)>,
    has_failed: bool,
    restarted: Option<Instant>,
    empty_since: Option<Instant>,
}

impl Doubt {
    pub(super) fn new(own_pod: Option<String>) -> Self {
        Self { own: own_pod.map(|name| (name, false)), ..Self::default() }
    }

    pub(super) fn note_failure(&mut self) {
        self.has_failed = true;
    }

    pub(super) fn judge(&mut self, pods: &[Pod], socket: (u64, i64, i64), now: Instant) -> Verdict {
        let is_another = self.socket.replace(socket).is_some_and(|known| known != socket);
        if std::mem::take(&mut self.has_failed) || is_another {
            self.restarted = Some(now);
        }
        self.empty_since = pods.is_empty().then(|| self.empty_since.unwrap_or(now));
        let has_devices = |pod: &&Pod| {
            pod.containers.iter().any(|own| !own.devices.is_empty() || !own.claims.is_empty())
        };
        let name = |pod: &Pod| (pod.namespace.clone(), pod.name.clone());
        let holders: BTreeSet<_> = pods.iter().filter(has_devices).map(name).collect();
        let within = |since: Option<Instant>, limit| since.is_some_and(|since| now - since < limit);
        let lacks_own = self.own.as_mut().is_some_and(|(name, was_listed)| {
            let is_listed = pods.iter().any(|pod| pod.name == *name);
            *was_listed |= is_listed;
            *was_listed && !is_listed
        });
        if lacks_own
            || self.holders.as_ref().map_or(pods.is_empty(), |known| !known.is_subset(&holders))
        {
            if within(self.restarted, SETTLING) || within(self.empty_since, SETTLING) {
                return Verdict::Wait;
            } else if lacks_own || pods.is_empty() && within(self.restarted, STARTING) {
                return Verdict::Lost;
            }
        }
        self.restarted = self.restarted.filter(|_| within(self.restarted, SETTLING));
        self.holders = Some(holders);
        Verdict::Believe
    }
}

#[cfg(test)]
mod tests {
    use super::super::pod_resources::{Container, Devices};
    use super::Verdict::{Believe, Lost, Wait};
    use super::*;

    /// Each step is the second, the socket's inode, and a letter for each pod. Capitals have GPUs,
    /// and `z` is the agent.
    #[track_caller]
    fn check(steps: &[(u64, u64, &str, Verdict)]) {
        let (mut doubt, start) = (Doubt::new(Some("z".into())), Instant::now());
        for (second, inode, pods, expected) in steps {
            let pod = |name: char| {
                let devices = name.is_uppercase().then(Devices::default).into_iter().collect();
                let containers = vec![Container { devices, ..Container::default() }];
                Pod { name: name.into(), containers, ..Pod::default() }
            };
            let pods: Vec<_> = pods.chars().map(pod).collect();
            let now = start + Duration::from_secs(*second);
            assert_eq!(doubt.judge(&pods, (*inode, 0, 0), now), *expected, "at {second}");
        }
    }

    #[test]
    fn a_pod_that_leaves_a_steady_kubelet_has_left() {
        check(&[
            (0, 1, "ABx", Believe),
            (1, 1, "Bx", Believe),
            (2, 1, "x", Believe),
            (3, 1, "", Believe),
        ]);
        check(&[(0, 1, "A", Believe), (1, 1, "", Wait), (5, 1, "", Wait), (6, 1, "", Believe)]);
    }

    #[test]
    fn a_new_kubelet_is_given_time_to_learn_its_pods() {
        check(&[
            (0, 1, "ABx", Believe),
            (9, 2, "", Wait),
            (10, 2, "Ax", Wait),
            (11, 2, "ABx", Believe),
        ]);
        check(&[(0, 1, "", Wait), (1, 1, "A", Believe)]);
        // Without its API server it has only its static pods.
        check(&[
            (0, 1, "Axz", Believe),
            (9, 2, "x", Wait),
            (999, 2, "x", Lost),
            (1000, 2, "xz", Believe),
        ]);
        check(&[(0, 1, "ABx", Believe), (9, 2, "Ax", Wait), (14, 2, "Ax", Believe)]);
        check(&[(0, 1, "A", Believe), (9, 2, "", Wait), (20, 2, "", Lost), (309, 2, "", Believe)]);
    }
}
