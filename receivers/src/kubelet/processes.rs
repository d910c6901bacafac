//! Each pod's part of a shared GPU: NVML gives processes, their cgroups give containers, and the
//! API server gives those containers' pods.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::api_server::PodFacts;
use super::mirror::Objects;
use crate::devices::{Layout, Process};
use crate::owners::{Holder, Usage};

/// Where a process runs.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Home {
    /// The ids in its cgroup's path. There are several on a node that is itself a container.
    Container(Vec<String>),
    /// In no container.
    Host,
    /// It has ended, or cannot be seen from here.
    Unseen,
}

/// Cgroup versions, drivers and runtimes all write the path differently, and a cgroup namespace
/// cuts its start off. What they agree on is the container's 64 hexadecimal digits.
fn parse(cgroups: &str) -> Home {
    let words = cgroups.split(|c: char| !c.is_ascii_hexdigit());
    let ids: BTreeSet<_> = words.filter(|word| word.len() == 64).map(str::to_owned).collect();
    if ids.is_empty() { Home::Host } else { Home::Container(ids.into_iter().collect()) }
}

/// Read anew each round, so that a reused pid is never taken for its last owner.
pub(super) fn homes(proc: &Path, cards: &[Layout]) -> BTreeMap<u32, Home> {
    let processes = cards.iter().flat_map(|card| card.processes.iter().flatten());
    let home = |Process { pid, .. }: &Process| {
        let cgroups = std::fs::read(proc.join(format!("{pid}/cgroup")));
        (*pid, cgroups.map_or(Home::Unseen, |bytes| parse(&String::from_utf8_lossy(&bytes))))
    };
    processes.map(home).collect()
}

/// The namespace, pod and container of a process; `Some(None)` if it is in no pod.
fn place<'a>(home: &Home, pods: &'a Objects<PodFacts>) -> Option<Option<[&'a str; 3]>> {
    let ids = match home {
        Home::Container(ids) => ids,
        Home::Host => return Some(None),
        Home::Unseen => return None,
    };
    let found = pods.iter().find_map(|((namespace, pod), facts)| {
        let (_, container) = facts.containers.iter().find(|(id, _)| ids.contains(id))?;
        Some([&**namespace, pod, container])
    });
    found.map(Some)
}

/// What each holder has of each device, and how many processes could not be placed. A holder with
/// no process has 0 only if that is certain.
pub(super) fn usages<'a>(
    cards: &[Layout],
    homes: &BTreeMap<u32, Home>,
    pods: &Objects<PodFacts>,
    holders: impl Iterator<Item = &'a Holder> + Clone,
) -> (Vec<Usage>, u64) {
    let (mut usages, mut unplaced) = (Vec::new(), 0);
    for card in cards {
        let Some(processes) = &card.processes else { continue };
        let mut instances: Vec<_> = card.parts.iter().map(|part| part.instance.clone()).collect();
        instances.dedup();
        instances.extend(card.parts.is_empty().then_some(None));
        for instance in instances {
            let here = processes.iter().filter(|process| process.instance == instance);
            let placed: Vec<_> = here
                .map(|own| (own, homes.get(&own.pid).and_then(|home| place(home, pods))))
                .collect();
            let lost = placed.iter().filter(|(_, place)| place.is_none()).count() as u64;
            unplaced += lost;
            for holder in holders.clone() {
                let is_own = |place: [&str; 3]| {
                    let mut labels = ["namespace", "pod", "container"].into_iter().zip(place);
                    labels.all(|(key, value)| holder.get(key).is_none_or(|own| own == value))
                };
                let own = placed.iter().filter(|(_, place)| place.flatten().is_some_and(is_own));
                let own: Vec<_> = own.map(|&(process, _)| process).collect();
                let sum = |figure: fn(&Process) -> Option<f64>| {
                    own.iter().try_fold(0.0, |sum, &process| Some(sum + figure(process)?))
                };
                // Where the driver has no utilisation for any process, none is not 0.
                let has_activity =
                    instance.is_none() && placed.iter().all(|(own, _)| own.kernel_active.is_some());
                if !own.is_empty() || lost == 0 {
                    usages.push(Usage {
                        uuid: card.uuid.clone(),
                        instance: instance.clone(),
                        holder: holder.clone(),
                        bytes: sum(|process| process.bytes),
                        kernel_active: sum(|process| process.kernel_active)
                            .filter(|_| has_activity)
                            .map(|sum| sum.min(1.0)),
                    });
                }
            }
        }
    }
    (usages, unplaced)
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// Each id is 64 digits from the file, and a path made of the ids gives them again.
    pub fn cgroups(bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes);
        let Home::Container(ids) = parse(&text) else { return false };
        assert!(ids.iter().all(|id| id.len() == 64 && text.contains(id)));
        assert_eq!(parse(&format!("0::/{}", ids.join("/"))), Home::Container(ids));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_container_is_found_in_every_layout_of_cgroups() {
        let id = "c0ffee0123456789".repeat(4);
        let (uid, slice) =
            ("2c48913c-b29f-11e7-9350-020968147796", "2c48913c_b29f_11e7_9350_020968147796");
        for cgroups in [
            format!(
                "11:memory:/kubepods/besteffort/pod{uid}/{id}\n10:cpu,cpuacct:/kubepods/besteffort/pod{uid}/{id}\n0::/\n"
            ),
            format!("3:pids:/kubepods/pod{uid}/{id}\n"),
            format!(
                "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{slice}.slice/cri-containerd-{id}.scope\n"
            ),
            format!("0::/kubepods.slice/kubepods-pod{slice}.slice/docker-{id}.scope\n"),
            format!(
                "0::/system.slice/containerd.service/kubepods-pod{slice}.slice:cri-containerd:{id}\n"
            ),
            format!("0::/../../../pod{uid}/{id}\n"),
            format!("0::/../crio-{id}.scope/container\n"),
        ] {
            assert_eq!(parse(&cgroups), Home::Container(vec![id.clone()]), "{cgroups}");
        }
        let outer = "ab".repeat(32);
        let nested = parse(&format!("0::/docker/{outer}/kubepods/pod{uid}/{id}\n"));
        assert_eq!(nested, Home::Container(vec![outer, id]));
        assert_eq!(parse("0::/system.slice/nvidia-mps.service\n"), Home::Host);
    }
}
