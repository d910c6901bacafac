//! What a series' labels say about its card.

use gpupipe_model::identity::Fingerprints;
use gpupipe_model::store::SeriesView;
use serde::{Deserialize, Serialize};

use super::unplaced::Unplaced;

/// The labels under which gpupipe and the GPU exporters put a card's UUID.
pub const UUID_LABELS: [&str; 4] = ["UUID", "uuid", "gpu_uuid", "GPU_UUID"];

/// The labels that name a machine, the most reliable first. A scrape target's address is the last
/// resort, because it changes when an exporter's pod is replaced.
pub const MACHINE_LABELS: [&str; 13] = [
    "node",
    "Hostname",
    "hostname",
    "HOSTNAME",
    "k8s.node.name",
    "k8s_node_name",
    "kubernetes_node",
    "node_name",
    "nodename",
    "host.name",
    "host",
    "instance",
    "service.instance.id",
];

/// What drivers and exporters write when they have no UUID to give.
const PLACEHOLDERS: [&str; 6] = ["n/a", "na", "none", "null", "unknown", "<<<null>>>"];

/// Whether `uuid` can identify a card. One that is empty, all zeros, all `f` or a word such as
/// `N/A` cannot: virtual GPUs give such values, the same on every card.
pub fn is_usable_uuid(uuid: &str) -> bool {
    let bare = uuid.strip_prefix("GPU-").unwrap_or(uuid);
    let bare = bare.strip_prefix("0x").unwrap_or(bare);
    // A UUID of all zeros is a placeholder. But a short value with the `GPU-` prefix, such as
    // `GPU-0`, is a name that someone chose, and is accepted.
    let is_long = bare.len() >= 8 || !uuid.starts_with("GPU-");
    let is_filled_with =
        |digit: char| is_long && bare.chars().all(|c| c == '-' || c.eq_ignore_ascii_case(&digit));
    let is_placeholder = PLACEHOLDERS.iter().any(|word| bare.eq_ignore_ascii_case(word));
    let is_all_ones = bare.len() >= 8 && is_filled_with('f');
    !(bare.is_empty() || is_filled_with('0') || is_all_ones || is_placeholder)
}

/// Whether `value` has the form of NVIDIA's UUIDs: `GPU-`, then 8-4-4-4-12 hexadecimal digits.
fn has_nvidia_form(value: &str) -> bool {
    value.strip_prefix("GPU-").is_some_and(|digits| {
        digits.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && digits.chars().all(|c| c == '-' || c.is_ascii_hexdigit())
    })
}

/// The UUID of a series' card, if it has a usable one. When a scraper has renamed the label, an
/// NVIDIA UUID is still found by its form.
pub fn usable_uuid(series: SeriesView<'_>) -> Option<&str> {
    let named = UUID_LABELS.iter().map(|key| series.label(key));
    let renamed = series.labels().map(|label| label.value).filter(|value| has_nvidia_form(value));
    named.chain(renamed).find(|uuid| is_usable_uuid(uuid))
}

/// The name of the machine that a series is from. Empty if no label gives one.
pub fn machine(series: SeriesView<'_>) -> &str {
    let names = MACHINE_LABELS.iter().map(|key| series.label(key));
    let mut names = names.filter(|name| !name.is_empty());
    let first = names.clone().next().unwrap_or_default();
    // A name that starts with `localhost` is used only if there is no other, because many machines
    // call themselves that.
    names.find(|name| !name.starts_with("localhost")).unwrap_or(first)
}

/// The name of the cluster that a series is from. Empty if no label gives one.
pub fn cluster(series: SeriesView<'_>) -> &str {
    series.first_label(&["cluster", "k8s.cluster.name", "k8s_cluster_name"])
}

/// Whether a machine's name is really that of an exporter's pod, which dcgm-exporter gives when it
/// has no `NODE_NAME`.
pub fn is_exporter_pod(machine: &str) -> bool {
    machine.contains("exporter")
}

/// The `gpu_uuid` that is given to a card with no usable UUID, so that queries can join on it.
pub fn stand_in_uuid(machine: &str, index: &str) -> String {
    format!("GPU-{machine}-{index}")
}

/// Where a card is installed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) struct Location {
    pub cluster: Box<str>,
    pub machine: Box<str>,
    /// The card's index on the machine, or else its PCI address.
    pub index: Box<str>,
}

impl Location {
    /// Whether two locations are on the same machine, which may be named with or without its
    /// domain.
    pub(super) fn is_on_machine_of(&self, other: &Self) -> bool {
        let has_domain_added = |long: &str, short: &str| {
            long.strip_prefix(short).is_some_and(|domain| domain.starts_with('.'))
        };
        let both_name_a_cluster = !self.cluster.is_empty() && !other.cluster.is_empty();
        if both_name_a_cluster && self.cluster != other.cluster {
            return false;
        }
        self.machine.eq_ignore_ascii_case(&other.machine)
            || has_domain_added(&self.machine, &other.machine)
            || has_domain_added(&other.machine, &self.machine)
    }

    /// The same location with the machine's name cut before its domain. `None` if it has no domain.
    pub(super) fn without_domain(&self) -> Option<Self> {
        let (host, _) = self.machine.split_once('.')?;
        let is_address = host.parse::<u8>().is_ok();
        (!is_address).then(|| Self { machine: host.into(), ..self.clone() })
    }

    /// The id of a card that is known only by this location.
    pub(super) fn id(&self) -> String {
        let uuid = stand_in_uuid(&self.machine, &self.index);
        if self.cluster.is_empty() { uuid } else { format!("{uuid}@{}", self.cluster) }
    }
}

/// The exporter that reports a card. It helps to decide whether two reports of one UUID are about
/// the same card.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) struct Reporter {
    /// A hash that is equal for exporters of one kind, which name machines in one way.
    pub kind: u64,
    /// A hash of the scrape target's address. `None` for series that were pushed by their source.
    pub target: Option<u64>,
    /// Whether the series gives the machine's real name. If not, the machine is known only by an
    /// exporter's pod name or address, and one machine can have several of those.
    pub names_machine: bool,
}

impl Reporter {
    fn of(series: SeriesView<'_>, machine: &str) -> Self {
        // The hashes are saved, so they must be the same in every process and release.
        let hasher = Fingerprints(1, 2);
        let naming = if is_exporter_pod(machine) { "pod" } else { "machine" };
        let job = series.first_label(&["job", "service.name"]);
        let target = series.first_label(&["instance", "service.instance.id"]);
        let is_address = machine == target && machine.contains(':');
        Self {
            kind: hasher.of_words([job, naming]),
            names_machine: !is_address && !is_exporter_pod(machine),
            target: if target.is_empty() { None } else { Some(hasher.of_words([target])) },
        }
    }
}

/// What identifies a series' card: its UUID, its location, or both.
#[derive(Clone, Debug)]
pub struct CardKey<'a> {
    pub(super) uuid: Option<&'a str>,
    pub(super) location: Option<Location>,
    pub(super) reporter: Reporter,
}

impl<'a> CardKey<'a> {
    /// Reads the key of a series in the portable schema.
    pub fn of(series: SeriesView<'a>) -> Result<Self, Unplaced> {
        let machine = machine(series);
        let index = series.first_label(&["gpu", "pci_bus_id"]);
        let mut uuid = usable_uuid(series);
        let mut location = None;
        if !machine.is_empty() && !index.is_empty() {
            uuid = uuid.filter(|&uuid| uuid != stand_in_uuid(machine, index));
            let cluster = cluster(series);
            location = Some(Location {
                cluster: cluster.into(),
                machine: machine.into(),
                index: index.into(),
            });
        } else if uuid.is_none() {
            return Err(if index.is_empty() {
                Unplaced::NoCardLabel
            } else {
                Unplaced::NoNodeLabel
            });
        }
        Ok(Self { uuid, location, reporter: Reporter::of(series, machine) })
    }

    /// Makes a key from a name alone, for a component that also follows series with no card labels.
    pub fn named(name: &'a str) -> Self {
        Self {
            uuid: Some(name),
            location: None,
            reporter: Reporter { kind: 0, target: None, names_machine: false },
        }
    }

    /// The card's UUID, or else a name made from its location.
    pub fn id(&self) -> String {
        match (self.uuid, &self.location) {
            (None, Some(location)) => location.id(),
            (uuid, _) => uuid.unwrap_or_default().into(),
        }
    }

    /// Whether the UUID has NVIDIA's form. Such a UUID is unique unless a rule has overwritten it.
    pub(super) fn has_nvidia_uuid(&self) -> bool {
        self.uuid.is_some_and(has_nvidia_form)
    }
}
