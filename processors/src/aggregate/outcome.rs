//! What becomes of each sample that a rule matches, and the counters that report it.

use gpupipe_pipeline::metrics::{Counter, Meter};

/// What became of a sample that a rule matched. If its groups differ, the greatest is counted.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Outcome {
    Aggregated,
    /// The sample's window had already closed.
    Late,
    /// The sample has the same timestamp as an earlier sample of its series.
    Repeated,
    /// The sample is older than one of its series that has been counted, and fills no gap.
    OutOfOrder,
    /// The value is NaN, an infinity, or a histogram with too many bounds.
    NotFinite,
    /// The sample's timestamp is over ten minutes ahead of gpupipe's clock.
    TooFarAhead,
    /// There is no memory for the sample's series or for its buckets.
    StoreFull,
}

/// The values of the `fate` label, in the order of [`Outcome`]'s variants.
const LABELS: [&str; 7] =
    ["aggregated", "late", "repeated", "out_of_order", "not_finite", "too_far_ahead", "store_full"];

/// The matched samples of one batch, counted without atomic operations.
#[derive(Default)]
pub(super) struct BatchCounts {
    by_outcome: [u64; LABELS.len()],
    /// Samples of a metric type to which none of the matching rules' outputs applies.
    pub unsupported: u64,
}

impl BatchCounts {
    #[inline]
    pub(super) fn add(&mut self, outcome: Outcome) {
        self.by_outcome[outcome as usize] += 1;
    }
}

/// The counters for one [`Outcome`].
struct OutcomeCounter {
    samples: Counter,
    /// The pipeline's count of dropped points. `None` under `keep_input`, which drops nothing.
    dropped: Option<Counter>,
}

/// The series of `gpupipe_aggregate_samples_total`.
pub(super) struct SampleCounters {
    by_outcome: [OutcomeCounter; LABELS.len()],
    unsupported: Counter,
}

impl SampleCounters {
    pub(super) fn new(meter: &Meter, keep_input: bool) -> Self {
        let help = "Samples that a rule matched, by what became of them.";
        let samples =
            |label| meter.counter("gpupipe_aggregate_samples_total", help, &[("fate", label)]);
        let by_outcome = LABELS.map(|label| OutcomeCounter {
            samples: samples(label),
            dropped: if keep_input { None } else { Some(meter.dropped(label)) },
        });
        Self { by_outcome, unsupported: samples("unsupported") }
    }

    pub(super) fn add(&self, counts: &BatchCounts) {
        self.unsupported.add(counts.unsupported);
        for (counter, count) in self.by_outcome.iter().zip(counts.by_outcome) {
            counter.samples.add(count);
            if let Some(dropped) = &counter.dropped {
                dropped.add(count);
            }
        }
    }
}
