//! The report's section on GPU samples whose labels do not say which card they are from.

use gpupipe_pipeline::metrics::Reading;
use gpupipe_terminal::counted;
use serde::Serialize;

use crate::counters;

const POINTS_UNPLACED: &str = "gpupipe_gpu_unplaced_points_total";

/// The GPU samples that one processor could not place on a card, for one reason.
#[derive(Serialize)]
pub(super) struct Unplaced {
    pub processor: String,
    /// The `reason` label of the processor's counter: `no_card_label` or `no_node_label`.
    pub reason: String,
    pub points: u64,
    /// An explanation for the user of why the samples' card is unknown, and which labels to keep.
    pub text: String,
}

/// Explains a `reason`, and says which label to keep.
fn advice(reason: &str) -> &'static str {
    match reason {
        "no_card_label" => {
            "Their series have no UUID, GPU index or PCI address. Keep the UUID label (`UUID` or \
             `gpu_uuid`), or else the index (`gpu`) together with `node`, `Hostname` or `instance`."
        }
        "no_node_label" => {
            "Their series have a GPU index, but no usable UUID and no node, so cards of different \
             nodes cannot be told apart. Keep the UUID label (`UUID` or `gpu_uuid`), or one of \
             `node`, `Hostname` and `instance`."
        }
        _ => "Keep the UUID label (`UUID` or `gpu_uuid`).",
    }
}

/// Reads the processors' counters of unplaced samples, with most samples first.
pub(super) fn find(readings: &[Reading]) -> Vec<Unplaced> {
    let mut rows = Vec::new();
    for reading in counters::nonzero(readings, POINTS_UNPLACED) {
        let processor = reading.label("processor");
        let reason = reading.label("reason");
        let points = reading.value as u64;
        let text = format!(
            "`{processor}` could not place {} on a card ({reason}). {}",
            counted(points, "sample"),
            advice(reason)
        );
        rows.push(Unplaced { processor: processor.into(), reason: reason.into(), points, text });
    }
    rows
}

#[cfg(test)]
mod tests {
    use gpupipe_pipeline::metrics::{Registry, Role};

    use super::*;

    #[test]
    fn each_processor_and_reason_gets_a_row_that_names_the_label_to_keep() {
        let registry = Registry::default();
        for (processor, reason, points) in [
            ("normalize", "no_card_label", 1),
            ("normalize", "no_node_label", 0),
            ("accounting", "no_node_label", 1200),
        ] {
            let meter = registry.meter(Role::Processor, processor).within("main");
            meter.counter(POINTS_UNPLACED, "", &[("reason", reason)]).add(points);
        }
        let rows = find(&registry.read());
        let [most, fewest] = &rows[..] else { panic!("{} rows", rows.len()) };
        assert_eq!((&*most.processor, &*most.reason), ("accounting", "no_node_label"));
        assert!(most.text.starts_with("`accounting` could not place 1,200 samples on a card"));
        assert!(most.text.contains("no node") && most.text.contains("`Hostname`"));
        assert_eq!(fewest.points, 1);
        assert!(fewest.text.contains("no UUID, GPU index or PCI address"));
    }
}
