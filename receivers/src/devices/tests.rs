//! Tests that each card keeps a separate identity, whatever UUID its driver reports.

use std::sync::Arc;

use gpupipe_gpu::catalogue::Field;
use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};
use tracing::Span;

use super::card::ProbeId;
use super::node::Node;
use super::{Identity, Kind, Output, Report, State, XidEvent, XidInbox};

const NVML: usize = 0;
const DCGM: usize = 1;
const ZEROS: &str = "GPU-00000000-0000-0000-0000-000000000000";

fn gpu(index: u32, uuid: &str, address: &str) -> Arc<Identity> {
    let details = vec![("pci_bus_id".into(), address.into())];
    Arc::new(Identity { index, uuid: uuid.into(), details, ..Identity::default() })
}

/// A node with an NVML and a DCGM source, and every point that the node has emitted.
struct Machine {
    node: Node,
    session: u64,
    store: Store,
    batch: Batch,
}

impl Machine {
    fn new() -> Self {
        let mut node = Node::default();
        node.join("nvml".into(), Span::none(), Kind::Nvml, "n1".into());
        node.join("dcgm".into(), Span::none(), Kind::Dcgm, "n1".into());
        Self { node, session: 1, store: Store::new(usize::MAX / 2), batch: Batch::default() }
    }

    /// Makes the receiver `source` report one GPU. The GPU's power is 100 W plus its index, so that
    /// a test can tell the cards apart.
    fn read(&mut self, source: usize, gpu: &Arc<Identity>) {
        let mut report = Report { identity: Some(gpu.clone()), ..Report::of(State::Up) };
        report.add(Field::Power, Ok(100.0 + f64::from(gpu.index)));
        let probe = ProbeId { source, session: self.session, slot: gpu.index as usize };
        let time = Timestamp::now();
        let out = &mut Output { batch: &mut self.batch, store: &mut self.store, time };
        self.node.add_report(probe, report, out);
    }

    fn read_twice(&mut self, source: usize, gpus: &[Arc<Identity>]) {
        for gpu in gpus.iter().chain(gpus) {
            self.read(source, gpu);
        }
    }

    /// The `gpu_uuid` and last value of each series of a metric that has no stale marker last.
    fn live(&self, metric: &str) -> Vec<String> {
        let mut last = std::collections::BTreeMap::new();
        for point in self.batch.iter() {
            let series = self.store.view(point.series);
            if series.metric.name == metric {
                let labels: Vec<_> = series.labels().map(|label| label.value.to_owned()).collect();
                let uuid = series.labels().find(|label| label.key == "gpu_uuid").unwrap().value;
                let value = point.number().filter(|value| !value.is_nan());
                last.insert(labels, value.map(|value| format!("{uuid} {value}")));
            }
        }
        let mut live: Vec<_> = last.into_values().flatten().collect();
        live.sort();
        live
    }

    fn watts(&self) -> Vec<String> {
        self.live("gpu_power_watts")
    }
}

#[test]
fn cards_with_a_missing_zero_or_shared_uuid_are_named_by_address_in_any_order() {
    for uuid in ["", ZEROS, "GPU-shared"] {
        for order in [[0, 1, 2], [2, 1, 0]] {
            let gpus = [
                gpu(0, uuid, "00000000:1A:00.0"),
                gpu(1, uuid, "00000000:1B:00.0"),
                gpu(2, "GPU-good", "00000000:1C:00.0"),
            ];
            let mut machine = Machine::new();
            // Before NVML reads anything, DCGM reports one of the two cards that have the same
            // UUID.
            machine.read(DCGM, &gpus[1]);
            machine.read_twice(NVML, &order.map(|index| gpus[index].clone()));
            machine.read_twice(DCGM, &gpus);
            let expected = ["GPU-good 102", "GPU-n1-0000:1a:00.0 100", "GPU-n1-0000:1b:00.0 101"];
            assert_eq!(machine.watts(), expected, "{uuid:?} {order:?}");
            assert_eq!(machine.live("gpu_up").len(), 3);
        }
    }
}

#[test]
fn cards_without_an_address_are_named_by_index() {
    for uuid in ["", ZEROS, "GPU-shared"] {
        let mut machine = Machine::new();
        machine.read_twice(NVML, &[gpu(0, uuid, ""), gpu(1, uuid, "")]);
        assert_eq!(machine.watts(), ["GPU-n1-0 100", "GPU-n1-1 101"], "{uuid:?}");
    }
}

#[test]
fn a_card_named_by_index_is_renamed_once_its_address_can_be_read() {
    let mut machine = Machine::new();
    machine.read_twice(NVML, &[gpu(0, "", "")]);
    machine.read_twice(NVML, &[gpu(0, "", "0000:1a:00.0")]);
    assert_eq!(machine.live("gpu_up"), ["GPU-n1-0000:1a:00.0 1"]);
}

#[test]
fn virtual_functions_of_one_device_are_separate_cards() {
    let mut machine = Machine::new();
    machine.read_twice(NVML, &[gpu(0, "GPU-a", "0000:1a:02.0"), gpu(1, "GPU-b", "0000:1a:02.1")]);
    assert_eq!(machine.watts(), ["GPU-a 100", "GPU-b 101"]);
}

#[test]
fn a_card_that_changes_index_in_a_new_session_keeps_its_uuid() {
    for (before, after) in [("0000:1b:00.0", "0000:1b:00.0"), ("", ""), ("0:1:0", "0:2:0")] {
        let mut machine = Machine::new();
        machine.read(NVML, &gpu(1, "GPU-b", before));
        machine.session += 1;
        machine.read_twice(NVML, &[gpu(0, "GPU-b", after)]);
        assert_eq!(machine.watts(), ["GPU-b 100"]);
    }
}

#[test]
fn a_uuid_that_only_one_receiver_can_read_names_the_card_for_both() {
    let mut machine = Machine::new();
    for _ in 0..2 {
        machine.read(DCGM, &gpu(0, "", "0000:1a:00.0"));
        machine.read(NVML, &gpu(0, "GPU-a", "0000:1a:00.0"));
    }
    machine.read(DCGM, &gpu(0, "", "0000:1a:00.0"));
    assert_eq!(machine.watts(), ["GPU-a 100"]);
}

#[test]
fn an_xid_counts_on_the_card_that_had_it_although_the_uuid_is_shared() {
    let gpus = [gpu(0, "GPU-shared", "0000:1a:00.0"), gpu(1, "GPU-shared", "0000:1b:00.0")];
    let mut machine = Machine::new();
    machine.read_twice(NVML, &gpus);
    let inbox = XidInbox::default();
    inbox.put(&gpus[1], XidEvent::since(std::time::Instant::now(), 79));
    let time = Timestamp::now();
    let out = &mut Output { batch: &mut machine.batch, store: &mut machine.store, time };
    machine.node.add_driver_xids(NVML, &inbox, out);
    assert_eq!(machine.live("gpu_xid_errors_total"), ["GPU-n1-0000:1b:00.0 1"]);
}
