//! gpupipe's metrics about itself, including the counters that account for every point.
//!
//! Along any path from a receiver to an exporter, while no batch is in flight:
//! `received + produced + recovered = sent + dropped + queued`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpupipe_model::FamilyType;
use parking_lot::Mutex;
use tracing::{Span, error_span};

/// A metric that only increases.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    /// Raises the counter by `amount`.
    #[inline]
    pub fn add(&self, amount: u64) {
        if amount != 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }

    /// The counter's present value.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A metric that can go up and down.
#[derive(Clone, Debug, Default)]
pub struct Gauge(Arc<AtomicU64>);

impl Gauge {
    /// Raises the gauge by `amount`.
    #[inline]
    pub fn add(&self, amount: u64) {
        if amount != 0 {
            self.0.fetch_add(amount, Relaxed);
        }
    }

    /// Lowers the gauge by `amount`, which must have been added before.
    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }

    /// Replaces the gauge's value.
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// The gauge's present value.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A function that computes a gauge's value each time the gauge is read.
type Probe = Arc<dyn Fn() -> f64 + Send + Sync>;

#[derive(Clone)]
enum Source {
    Atomic(Arc<AtomicU64>),
    Probe(Probe),
}

/// A series' metric name and labels.
type Key = (&'static str, Vec<(&'static str, String)>);

#[derive(Clone)]
struct Registered {
    help: &'static str,
    family: FamilyType,
    source: Source,
}

/// The current value of one series of gpupipe's own metrics.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Reading {
    pub name: &'static str,
    pub help: &'static str,
    pub family: FamilyType,
    pub labels: Vec<(&'static str, String)>,
    pub value: f64,
}

impl Reading {
    /// Returns the value of the label `key`, or an empty string if the series has no such label.
    pub fn label(&self, key: &str) -> &str {
        self.labels.iter().find(|(name, _)| *name == key).map_or("", |(_, value)| value)
    }
}

/// A row of a [`Table`]: its labels, and its value.
pub type Row = (Vec<(&'static str, String)>, f64);

/// A metric whose labels come from the data. The component replaces all of the metric's series at
/// once, and must bound their number.
#[derive(Clone, Default)]
pub struct Table(Arc<Mutex<Vec<Row>>>);

impl Table {
    /// Replaces all of the table's series.
    pub fn set(&self, rows: impl IntoIterator<Item = Row>) {
        let rows = rows.into_iter().collect();
        *self.0.lock() = rows;
    }
}

/// The registry's entry for a [`Table`].
struct RegisteredTable {
    key: Key,
    help: &'static str,
    /// A weak reference, so that the table's series disappear with the component that owns them.
    rows: Weak<Mutex<Vec<Row>>>,
}

/// Every metric of the process. Outside a [`Table`], labels come from the config and the code.
#[derive(Clone, Default)]
pub struct Registry {
    series: Arc<Mutex<BTreeMap<Key, Registered>>>,
    tables: Arc<Mutex<Vec<RegisteredTable>>>,
}

fn family_of(name: &str) -> FamilyType {
    if name.ends_with("_total") { FamilyType::Counter } else { FamilyType::Gauge }
}

impl Registry {
    /// Creates the meter of one component. Copies of a processor in several pipelines share their
    /// counters.
    pub fn meter(&self, role: Role, name: &str) -> Meter {
        // Component spans have the error level, so that they are enabled at every log level.
        let span = match role {
            Role::Receiver => error_span!(parent: None, "receiver", component = name),
            Role::Processor => error_span!(parent: None, "processor", component = name),
            Role::Exporter => error_span!(parent: None, "exporter", component = name),
        };
        Meter { registry: self.clone(), role, name: name.to_owned(), pipeline: String::new(), span }
    }

    /// Reads every series, sorted by name.
    pub fn read(&self) -> Vec<Reading> {
        // The functions that compute gauges take other locks, so the list of series is copied, and
        // they run after the registry's lock is released.
        let series = self.series.lock().clone();
        let mut readings = Vec::with_capacity(series.len());
        for ((name, labels), Registered { help, family, source }) in series {
            let value = match source {
                Source::Atomic(value) => value.load(Relaxed) as f64,
                Source::Probe(probe) => probe(),
            };
            readings.push(Reading { name, help, family, labels, value });
        }
        readings.extend(self.read_tables());
        readings.sort_by_key(|reading| reading.name);
        readings
    }

    /// Reads the rows of every table, adding up the rows that have the same name and labels.
    fn read_tables(&self) -> impl Iterator<Item = Reading> {
        let mut readings = BTreeMap::<Key, Reading>::new();
        for table in self.tables.lock().iter() {
            let Some(rows) = table.rows.upgrade() else { continue };
            let (name, component_labels) = &table.key;
            for (row_labels, value) in rows.lock().iter() {
                let labels = [&component_labels[..], row_labels].concat();
                let reading = readings.entry((name, labels.clone())).or_insert(Reading {
                    name,
                    help: table.help,
                    family: family_of(name),
                    labels,
                    value: 0.0,
                });
                reading.value += value;
            }
        }
        readings.into_values()
    }

    /// Removes the gauges of a component that a reload has removed. The component's counters stay,
    /// so that the points received still equal those sent, dropped and queued.
    pub(crate) fn forget_gauges(&self, role: Role, component: &str) {
        self.series.lock().retain(|(_, labels), registered| {
            let is_of_component =
                labels.first().is_some_and(|(key, name)| *key == role.word() && name == component);
            !is_of_component || registered.family == FamilyType::Counter
        });
    }

    /// Sets the counters of all components of a role to 0.
    pub(crate) fn reset_counters(&self, role: Role) {
        for ((_, labels), registered) in self.series.lock().iter() {
            let is_of_role = |(key, value): &(_, String)| {
                *key == role.word() || *key == "kind" && value == role.word()
            };
            if let Source::Atomic(value) = &registered.source
                && registered.family == FamilyType::Counter
                && labels.iter().any(is_of_role)
            {
                value.store(0, Relaxed);
            }
        }
    }

    /// Registers a counter of the whole process, or finds the one with this name and labels.
    pub fn counter(&self, key: Key, help: &'static str) -> Counter {
        Counter(self.atomic(key, help, FamilyType::Counter))
    }

    /// Registers a gauge of the whole process, or finds the one with this name and labels.
    pub fn gauge(&self, key: Key, help: &'static str) -> Gauge {
        Gauge(self.atomic(key, help, FamilyType::Gauge))
    }

    fn atomic(&self, key: Key, help: &'static str, family: FamilyType) -> Arc<AtomicU64> {
        debug_assert_eq!(family, family_of(key.0), "only counters end in `_total`: {}", key.0);
        let new = || Registered { help, family, source: Source::Atomic(Arc::default()) };
        match &self.series.lock().entry(key).or_insert_with(new).source {
            Source::Atomic(value) => value.clone(),
            Source::Probe(_) => Arc::default(),
        }
    }

    pub(crate) fn probe(&self, key: Key, help: &'static str, probe: Probe) {
        let source = Source::Probe(probe);
        self.series.lock().insert(key, Registered { help, family: FamilyType::Gauge, source });
    }
}

/// The three kinds of component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Role {
    Receiver,
    Processor,
    Exporter,
}

impl Role {
    /// The role's name in labels and messages, such as `receiver`.
    pub fn word(self) -> &'static str {
        match self {
            Self::Receiver => "receiver",
            Self::Processor => "processor",
            Self::Exporter => "exporter",
        }
    }
}

/// Registers one component's metrics, and holds the component's log span. Registering a metric
/// twice gives two handles to the same value.
#[derive(Clone)]
pub struct Meter {
    registry: Registry,
    role: Role,
    name: String,
    pipeline: String,
    span: Span,
}

impl Meter {
    /// The component's name in the config.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The span that names this component in the log, as in `warn!(parent: meter.span(), "…")`.
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Returns the meter for the copy of a processor that runs in `pipeline`.
    pub fn within(self, pipeline: &str) -> Self {
        Self { pipeline: pipeline.to_owned(), ..self }
    }

    /// The name of a processor's pipeline. Empty if the component belongs to no single pipeline.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// The registry of all of the process's metrics.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    /// The counter of points that this component dropped for `reason`.
    pub fn dropped(&self, reason: &str) -> Counter {
        let labels = vec![
            ("component", self.name.clone()),
            ("kind", self.role.word().to_owned()),
            ("reason", reason.to_owned()),
        ];
        let help = "Points that were not passed on, by where and why.";
        self.registry.counter(("gpupipe_points_dropped_total", labels), help)
    }

    /// The counter of points that this processor made.
    pub fn produced(&self) -> Counter {
        let help = "Points that a processor made, such as aggregates and stale markers.";
        self.counter("gpupipe_points_produced_total", help, &[])
    }

    /// The counter of points that this exporter's backend has accepted.
    pub fn sent(&self) -> Counter {
        self.counter("gpupipe_points_sent_total", "Points that a backend has accepted.", &[])
    }

    /// The counter of points that this exporter has taken up from an earlier process or exporter.
    pub fn recovered(&self) -> Counter {
        let help = "Points that a queue took up from an earlier process or exporter.";
        self.counter("gpupipe_points_recovered_total", help, &[])
    }

    /// Registers a counter of this component. Its name must end in `_total`.
    pub fn counter(
        &self,
        name: &'static str,
        help: &'static str,
        labels: &[(&'static str, &str)],
    ) -> Counter {
        self.registry.counter(self.key(name, labels), help)
    }

    /// Registers a gauge of this component.
    pub fn gauge(
        &self,
        name: &'static str,
        help: &'static str,
        labels: &[(&'static str, &str)],
    ) -> Gauge {
        self.registry.gauge(self.key(name, labels), help)
    }

    /// Registers a metric whose labels come from the data. Where copies of a processor have rows
    /// with the same labels, the values are added up.
    pub fn table(&self, name: &'static str, help: &'static str) -> Table {
        let table = Table::default();
        let mut tables = self.registry.tables.lock();
        tables.retain(|registered| registered.rows.strong_count() > 0);
        tables.push(RegisteredTable {
            key: self.key(name, &[]),
            help,
            rows: Arc::downgrade(&table.0),
        });
        table
    }

    /// Registers a gauge whose value `probe` computes each time the gauge is read.
    pub fn probe(
        &self,
        name: &'static str,
        help: &'static str,
        probe: impl Fn() -> f64 + Send + Sync + 'static,
    ) {
        self.registry.probe(self.key(name, &[]), help, Arc::new(probe));
    }

    fn key(&self, name: &'static str, labels: &[(&'static str, &str)]) -> Key {
        let component = [(self.role.word(), self.name.as_str())];
        let labels = component.iter().chain(labels).map(|&(key, value)| (key, value.to_owned()));
        (name, labels.collect())
    }
}
