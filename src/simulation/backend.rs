//! The backend that the gateway pushes to. It stores every sample, and notes each one that is wrong on
//! arrival.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::clock::Millis;
use super::protobuf::{self, Labels, Value};
use super::results::{Results, describe, is_computed};

struct Series {
    labels: Labels,
    is_computed: bool,
    /// Each sample's value, and the number of the last request that had it.
    samples: BTreeMap<Millis, (Value, usize)>,
}

#[derive(Default)]
pub(super) struct Backend {
    pub is_down: bool,
    /// The number of requests that have been stored.
    pub requests: usize,
    /// What was wrong with the samples as they arrived.
    pub faults: Vec<String>,
    /// The requests that the gateway cannot know to have been stored.
    repeatable: BTreeSet<usize>,
    series: HashMap<Vec<u8>, Series>,
}

impl Backend {
    /// Stores a compressed request.
    pub(super) fn store(&mut self, body: &[u8]) {
        self.requests += 1;
        let request = snap::raw::Decoder::new().decompress_vec(body).unwrap();
        protobuf::read_samples(&request, |encoded_labels, time, value| {
            let series = self.series.entry(encoded_labels.to_vec()).or_insert_with(|| {
                let labels = protobuf::decode_labels(encoded_labels);
                Series { is_computed: is_computed(&labels), labels, samples: BTreeMap::new() }
            });
            let is_in_order = series.samples.last_key_value().is_none_or(|(&last, _)| last < time);
            let fault = match series.samples.insert(time, (value, self.requests)) {
                Some((old, _)) if old != value => format!("has both {old:?} and {value:?}"),
                Some((_, request)) if series.is_computed && !self.repeatable.contains(&request) => {
                    "is repeated".into()
                }
                None if series.is_computed && !is_in_order => "is out of order".into(),
                _ => return,
            };
            self.faults.push(format!("{} at {time} {fault}", describe(&series.labels)));
        });
    }

    /// Lets the gateway repeat its last request, which is its send window.
    pub(super) fn allow_repeat_of_last(&mut self) {
        self.repeatable.insert(self.requests);
    }

    /// Lets the gateway repeat any request so far, since its queue may have lost its cursor.
    pub(super) fn allow_repeat_of_all(&mut self) {
        self.repeatable.extend(1..=self.requests);
    }

    pub(super) fn results(&self) -> Results {
        let values = |series: &Series| {
            series.samples.iter().map(|(&time, &(value, _))| (time, value)).collect()
        };
        self.series.values().map(|series| (series.labels.clone(), values(series))).collect()
    }
}
