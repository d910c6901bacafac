//! Measures each pod's use of a shared GPU. NVML lists the GPU's processes, a process's cgroup
//! names its container, and the API server says which pod has that container.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::api_server::PodFacts;
use super::object_cache::Objects;
use crate::devices::{Layout, Process};
use crate::owners::{Holder, Usage};

/// Where a process runs, according to its cgroup.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Location {
    /// In a container. Holds the container ids in the cgroup's path, of which there are several on
    /// a node that is itself a container.
    Container(Vec<String>),
    /// Outside any container.
    Host,
    /// The process has ended, or this agent cannot see it.
    Unknown,
}

/// Finds the container ids in the text of `/proc/<pid>/cgroup`.
///
/// Cgroup versions, drivers and runtimes all write the path differently, and a cgroup namespace
/// cuts off the path's start. But all of them write the container's id as 64 hexadecimal digits.
fn parse(cgroups: &str) -> Location {
    let words = cgroups.split(|c: char| !c.is_ascii_hexdigit());
    let ids: BTreeSet<_> = words.filter(|word| word.len() == 64).map(str::to_owned).collect();
    if ids.is_empty() { Location::Host } else { Location::Container(ids.into_iter().collect()) }
}

/// Reads the location of every process on the `cards`, by pid. Nothing is cached between polls, so
/// a reused pid is never mistaken for the process that had it before.
pub(super) fn locate(proc: &Path, cards: &[Layout]) -> BTreeMap<u32, Location> {
    let mut locations = BTreeMap::new();
    for Process { pid, .. } in cards.iter().flat_map(|card| card.processes.iter().flatten()) {
        let location = match std::fs::read(proc.join(format!("{pid}/cgroup"))) {
            Ok(bytes) => parse(&String::from_utf8_lossy(&bytes)),
            Err(_) => Location::Unknown,
        };
        locations.insert(*pid, location);
    }
    locations
}

/// Whom a process belongs to.
#[derive(Clone, Copy, PartialEq)]
enum Owner<'a> {
    Container {
        namespace: &'a str,
        pod: &'a str,
        container: &'a str,
    },
    /// The process runs outside any container, and so in no pod.
    Host,
    /// The process could not be seen, or its container is in no known pod.
    Unknown,
}

impl<'a> Owner<'a> {
    fn of(location: Option<&Location>, pods: &'a Objects<PodFacts>) -> Self {
        let ids = match location {
            Some(Location::Container(ids)) => ids,
            Some(Location::Host) => return Self::Host,
            Some(Location::Unknown) | None => return Self::Unknown,
        };
        for ((namespace, pod), facts) in pods {
            if let Some(found) = facts.containers.iter().find(|known| ids.contains(&known.id)) {
                return Self::Container { namespace, pod, container: &found.name };
            }
        }
        Self::Unknown
    }

    /// Whether the process is `holder`'s. A holder with no `container` label has all of its pod's
    /// processes.
    fn matches(self, holder: &Holder) -> bool {
        let Self::Container { namespace, pod, container } = self else { return false };
        let agrees = |label, value| holder.get(label).is_none_or(|held| held == value);
        agrees("namespace", namespace) && agrees("pod", pod) && agrees("container", container)
    }
}

/// Adds up one reading of the `processes`, or returns `None` if any process lacks the reading.
fn total(processes: &[&Process], reading: fn(&Process) -> Option<f64>) -> Option<f64> {
    processes.iter().try_fold(0.0, |sum, process| Some(sum + reading(process)?))
}

/// Returns each holder's usage of each GPU or MIG instance, and the number of processes whose pod
/// could not be found. A holder with no process on a device is given a usage of 0 only if the owner
/// of every process on that device is known.
pub(super) fn usages<'a>(
    cards: &[Layout],
    locations: &BTreeMap<u32, Location>,
    pods: &Objects<PodFacts>,
    holders: impl Iterator<Item = &'a Holder> + Clone,
) -> (Vec<Usage>, u64) {
    let mut usages = Vec::new();
    let mut unplaced = 0;
    for card in cards {
        let Some(processes) = &card.processes else { continue };
        let mut instances: Vec<_> = card.parts.iter().map(|part| part.instance.clone()).collect();
        instances.dedup();
        if card.parts.is_empty() {
            instances.push(None);
        }
        for instance in instances {
            let on_device: Vec<_> = processes
                .iter()
                .filter(|process| process.instance == instance)
                .map(|process| (process, Owner::of(locations.get(&process.pid), pods)))
                .collect();
            let unknown = on_device.iter().filter(|(_, owner)| *owner == Owner::Unknown).count();
            unplaced += unknown as u64;
            // Where the driver gives no utilisation for each process, as under MIG, a holder's
            // activity is unknown and must not be reported as 0.
            let has_activity = instance.is_none()
                && on_device.iter().all(|(process, _)| process.kernel_active.is_some());
            for holder in holders.clone() {
                let held = on_device.iter().filter(|(_, owner)| owner.matches(holder));
                let held: Vec<_> = held.map(|&(process, _)| process).collect();
                if held.is_empty() && unknown > 0 {
                    continue;
                }
                let kernel_active = if has_activity {
                    total(&held, |process| process.kernel_active).map(|sum| sum.min(1.0))
                } else {
                    None
                };
                usages.push(Usage {
                    uuid: card.uuid.clone(),
                    instance: instance.clone(),
                    holder: holder.clone(),
                    bytes: total(&held, |process| process.bytes),
                    kernel_active,
                });
            }
        }
    }
    (usages, unplaced)
}

#[cfg(feature = "fuzzing")]
impl crate::Checks {
    /// Checks the parser of `/proc/<pid>/cgroup`: each container id is 64 digits taken from the
    /// input, and parsing a path that is made of the ids gives the same ids.
    pub fn cgroups(bytes: &[u8]) -> bool {
        let text = String::from_utf8_lossy(bytes);
        let Location::Container(ids) = parse(&text) else { return false };
        assert!(ids.iter().all(|id| id.len() == 64 && text.contains(id)));
        assert_eq!(parse(&format!("0::/{}", ids.join("/"))), Location::Container(ids));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_container_is_found_in_every_layout_of_cgroups() {
        let id = "c0ffee0123456789".repeat(4);
        let uid = "2c48913c-b29f-11e7-9350-020968147796";
        let slice = "2c48913c_b29f_11e7_9350_020968147796";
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
            assert_eq!(parse(&cgroups), Location::Container(vec![id.clone()]), "{cgroups}");
        }
        let outer = "ab".repeat(32);
        let nested = parse(&format!("0::/docker/{outer}/kubepods/pod{uid}/{id}\n"));
        assert_eq!(nested, Location::Container(vec![outer, id]));
        assert_eq!(parse("0::/system.slice/nvidia-mps.service\n"), Location::Host);
    }
}
