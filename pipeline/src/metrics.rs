//! gpupipe's own metrics, with the account of every point at their centre.
//!
//! Along any path from a receiver to an exporter, at rest:
//! `received + produced + recovered = sent + dropped + queued`.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use gpupipe_model::FamilyType;
use parking_lot::Mutex;
use tracing::{Span, error_span};

/// A metric that only rises.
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

/// A metric that rises and falls.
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

type Probe = Arc<dyn Fn() -> f64 + Send + Sync>;

#[derive(Clone)]
enum Source {
    Atomic(Arc<AtomicU64>),
    Probe(Probe),
}

type Key = (&'static str, Vec<(&'static str, String)>);

#[derive(Clone)]
struct Registered {
    help: &'static str,
    family: FamilyType,
    source: Source,
}

/// One series of the admin page.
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
    /// The value of a label. A missing one is empty.
    pub fn label(&self, key: &str) -> &str {
        self.labels.iter().find(|(own, _)| *own == key).map_or("", |(_, value)| value)
    }
}

/// A row of a [`Table`]: its labels, and its value.
pub type Row = (Vec<(&'static str, String)>, f64);

/// A metric whose labels come from the data. Its component replaces all of its series at once, and
/// must bound their number.
#[derive(Clone, Default)]
pub struct Table(Arc<Mutex<Vec<Row>>>);

impl Table {
    /// Replaces its series.
    pub fn set(&self, rows: impl IntoIterator<Item = Row>) {
        let rows = rows.into_iter().collect();
        *self.0.lock() = rows;
    }
}

/// With its name and help. It goes with its component.
type RegisteredTable = (Key, &'static str, Weak<Mutex<Vec<Row>>>);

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
    /// The view of one component. Copies of a processor in several pipelines share their counts.
    pub fn meter(&self, role: Role, name: &str) -> Meter {
        // At the error level, so that the span is on at every log level.
        let span = match role {
            Role::Receiver => error_span!(parent: None, "receiver", component = name),
            Role::Processor => error_span!(parent: None, "processor", component = name),
            Role::Exporter => error_span!(parent: None, "exporter", component = name),
        };
        Meter { registry: self.clone(), role, name: name.to_owned(), pipeline: String::new(), span }
    }

    /// Every series, sorted by name.
    pub fn read(&self) -> Vec<Reading> {
        // Probes take other locks, so they run after this one is released.
        let series = self.series.lock().clone();
        let read = |((name, labels), Registered { help, family, source }): (Key, Registered)| {
            let value = match source {
                Source::Atomic(value) => value.load(Relaxed) as f64,
                Source::Probe(probe) => probe(),
            };
            Reading { name, help, family, labels, value }
        };
        let mut readings: Vec<_> = series.into_iter().map(read).collect();
        let mut rows = BTreeMap::<Key, (&'static str, f64)>::new();
        for ((name, own), help, table) in self.tables.lock().iter() {
            let Some(table) = table.upgrade() else { continue };
            for (labels, value) in table.lock().iter() {
                rows.entry((name, [&own[..], labels].concat())).or_insert((help, 0.0)).1 += value;
            }
        }
        readings.extend(rows.into_iter().map(|((name, labels), (help, value))| Reading {
            name,
            help,
            family: family_of(name),
            labels,
            value,
        }));
        readings.sort_by_key(|reading| reading.name);
        readings
    }

    /// A removed component's counters stay, so that the account still adds up.
    pub(crate) fn forget_gauges(&self, role: Role, component: &str) {
        self.series.lock().retain(|(_, labels), own| {
            let is_its = labels
                .first()
                .is_some_and(|(key, name)| (*key, &**name) == (role.word(), component));
            !is_its || own.family == FamilyType::Counter
        });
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
    /// The word for it in labels and messages.
    pub fn word(self) -> &'static str {
        match self {
            Self::Receiver => "receiver",
            Self::Processor => "processor",
            Self::Exporter => "exporter",
        }
    }
}

/// Makes one component's metrics. Asking twice for the same one gives the same count.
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

    /// The same, for the copy of a processor that runs in `pipeline`.
    pub fn within(self, pipeline: &str) -> Self {
        Self { pipeline: pipeline.to_owned(), ..self }
    }

    /// A processor's pipeline. Empty if it is in none.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// Every metric of the process.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    /// Points that end their way here, for `reason`.
    pub fn dropped(&self, reason: &str) -> Counter {
        let labels = vec![
            ("component", self.name.clone()),
            ("kind", self.role.word().to_owned()),
            ("reason", reason.to_owned()),
        ];
        let help = "Points that were not passed on, by where and why.";
        self.registry.counter(("gpupipe_points_dropped_total", labels), help)
    }

    /// Points that this processor made.
    pub fn produced(&self) -> Counter {
        let help = "Points that a processor made, such as aggregates and stale markers.";
        self.counter("gpupipe_points_produced_total", help, &[])
    }

    /// Points that this exporter's backend has accepted.
    pub fn sent(&self) -> Counter {
        self.counter("gpupipe_points_sent_total", "Points that a backend has accepted.", &[])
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

    /// Series whose labels come from the data. Equal rows of a processor's copies add up.
    pub fn table(&self, name: &'static str, help: &'static str) -> Table {
        let table = Table::default();
        let mut tables = self.registry.tables.lock();
        tables.retain(|(.., own)| own.strong_count() > 0);
        tables.push((self.key(name, &[]), help, Arc::downgrade(&table.0)));
        table
    }

    /// A gauge that is worked out when it is read.
    pub fn probe(
        &self,
        name: &'static str,
        help: &'static str,
        probe: impl Fn() -> f64 + Send + Sync + 'static,
    ) {
        self.registry.probe(self.key(name, &[]), help, Arc::new(probe));
    }

    fn key(&self, name: &'static str, labels: &[(&'static str, &str)]) -> Key {
        let own = [(self.role.word(), self.name.as_str())];
        (name, own.iter().chain(labels).map(|&(key, value)| (key, value.to_owned())).collect())
    }
}
