//! The tap: a processor that copies a pipeline's GPU readings to the fleet state, and changes no
//! point. It works out once for each series where that series' samples go.

use std::sync::Arc;

use gpupipe_gpu::cards::{self, CardKey, CardRef, CardTable, Unplaced};
use gpupipe_gpu::catalogue::{Field, Scope};
use gpupipe_model::store::{SeriesMap, SeriesView, Store};
use gpupipe_model::time::MAX_AHEAD;
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_pipeline::component::Processor;
use gpupipe_pipeline::metrics::{Counter, Registry};

use crate::card::Card;
use crate::clock::{self, Seconds};
use crate::device::{Device, INFO_FIELDS, InfoSeries, READING_FIELDS, Reading};
use crate::fleet_state::{Contents, FleetState};
use crate::memory::{NoRoom, clip};
use crate::outline::{ConfigOutline, PipelineOutline};
use crate::usage::{UsageKind, UsageTotals};

/// The fleet state may take `memory_limit` divided by this number.
const MEMORY_DIVISOR: usize = 16;
/// The most devices that the status page keeps for one card, including partitions that no longer
/// exist. A card that needs more is removed, and rebuilt from the series that arrive next.
const MAX_DEVICES: usize = 32;
/// The most allocations, verdicts and XID counts of one device.
const MAX_INFO_SERIES: usize = 128;
/// The most memory that the table of cards may spend on the labels that identify one card. A card
/// with longer labels is identified by a shortened name.
const MAX_KEY_BYTES: usize = 2048;

/// The settings of one pipeline's tap.
#[derive(Clone)]
pub struct TapConfig {
    /// How many of the pipeline's processors come before the tap.
    pub position: usize,
    fleet_state: FleetState,
    /// The pipeline's name.
    pipeline: Arc<str>,
    has_accounting: bool,
    tenant_label: String,
    max_card_bytes: usize,
    max_usage_bytes: usize,
    skipped: Counter,
}

impl ConfigOutline {
    /// Adds a pipeline, and returns the settings of its tap. `None` if the page is disabled, or if the
    /// pipeline is not known to carry GPU series.
    pub fn add(
        &mut self,
        outline: PipelineOutline,
        fleet_state: &FleetState,
        registry: &Registry,
        memory_limit: usize,
    ) -> Option<TapConfig> {
        let mut tap = None;
        if self.settings.enabled.0 {
            tap = TapConfig::new(&outline, fleet_state, registry, memory_limit / MEMORY_DIVISOR);
        }
        self.pipelines.push(outline);
        tap
    }
}

impl TapConfig {
    fn new(
        outline: &PipelineOutline,
        fleet_state: &FleetState,
        registry: &Registry,
        max_bytes: usize,
    ) -> Option<Self> {
        let position = outline.tap_position()?;
        let help = "Points that the status page had no room for. They are passed on all the same.";
        Some(Self {
            position,
            fleet_state: fleet_state.clone(),
            pipeline: outline.name.as_str().into(),
            has_accounting: outline.has("gpu_accounting"),
            tenant_label: outline.tenant_label().into(),
            max_card_bytes: max_bytes / 4 * 3,
            max_usage_bytes: max_bytes / 4,
            skipped: registry.counter(("gpupipe_status_skipped_total", Vec::new()), help),
        })
    }

    /// Makes the processor that copies the pipeline's GPU readings to the fleet state.
    pub fn tap(&self) -> Box<dyn Processor> {
        Box::new(Tap { config: self.clone(), routes: SeriesMap::default() })
    }
}

/// Where the samples of one series go.
#[derive(Clone, Copy)]
enum Route {
    /// The page does not show the series.
    Ignored,
    Usage(UsageKind),
    Device(Target),
    /// The status page had no room for the series. It is tried again once expired data has next
    /// been removed.
    Refused {
        last_sweep: Seconds,
    },
}

impl Route {
    /// Whether the route can still be used. If not, its series must be planned again.
    #[inline]
    fn is_current(self, contents: &Contents) -> bool {
        match self {
            Self::Ignored | Self::Usage(_) => true,
            Self::Device(target) => contents.cards.is_current(target.card),
            Self::Refused { last_sweep } => last_sweep == contents.last_sweep,
        }
    }
}

/// The device and metric that a series is about.
#[derive(Clone, Copy)]
struct Target {
    card: CardRef,
    /// The device's position among the card's devices.
    device: u8,
    field: Field,
    /// The position of the series' metric in [`READING_FIELDS`]. For a metric of [`INFO_FIELDS`],
    /// the position is past the end of that list.
    reading: u8,
}

struct Tap {
    config: TapConfig,
    routes: SeriesMap<Route>,
}

impl Processor for Tap {
    fn process(&mut self, batch: &mut Batch, store: &mut Store, engine_time: Timestamp) {
        let now = clock::now();
        let newest_believed = engine_time + MAX_AHEAD;
        let contents = &mut *self.config.fleet_state.contents(now);
        for (row, &series) in batch.series().iter().enumerate() {
            let known_route = self.routes.get(series);
            if matches!(known_route, Some(Route::Ignored)) {
                continue;
            }
            let point = batch.get(row);
            // A stale marker, or a point from a clock that is far ahead, is no evidence of where a
            // card is now. The table of cards is told so by being given the time 0.
            let shows_card = !point.is_stale() && point.time <= newest_believed;
            let sampled = if shows_card { point.time } else { Timestamp(0) };
            let route = match known_route {
                Some(route) if route.is_current(contents) => route,
                _ => {
                    let view = store.view(series);
                    let route = match self.config.plan(view, point, sampled, contents, now) {
                        Ok(Some(route)) => route,
                        Ok(None) => continue,
                        Err(NoRoom) => Route::Refused { last_sweep: contents.last_sweep },
                    };
                    self.routes.insert(series, route);
                    route
                }
            };
            if self.config.apply(route, point, sampled, store, contents, now).is_err() {
                self.config.skipped.add(1);
            }
        }
    }
}

/// A short name for a card whose labels give no [`CardKey`], or too long a key.
fn fallback_name(series: SeriesView<'_>) -> String {
    match cards::usable_uuid(series) {
        Some(uuid) => clip(uuid).into(),
        None => cards::stand_in_uuid(clip(cards::machine(series)), clip(series.label("gpu"))),
    }
}

impl TapConfig {
    /// Works out a series' route, and adds its card and device if they are new. `None` if `point` does
    /// not settle which card the series is about, so that the next point must be planned too.
    #[cold]
    fn plan(
        &self,
        series: SeriesView<'_>,
        point: Point<'_>,
        sampled: Timestamp,
        contents: &mut Contents,
        now: Seconds,
    ) -> Result<Option<Route>, NoRoom> {
        let name = series.metric.name.as_str();
        let mut fields = READING_FIELDS.into_iter().chain(INFO_FIELDS).enumerate();
        let Some((reading, field)) = fields.find(|(_, field)| field.row().name == name) else {
            return Ok(Some(match UsageKind::of(series) {
                Some(kind) if self.has_accounting => Route::Usage(kind),
                _ => Route::Ignored,
            }));
        };

        let card_name;
        let key = match CardKey::of(series) {
            Ok(key) if CardTable::<Card>::max_bytes_for(&key) <= MAX_KEY_BYTES => key,
            Err(Unplaced::NoCardLabel) => return Ok(Some(Route::Ignored)),
            Ok(_) | Err(Unplaced::NoNodeLabel) => {
                card_name = fallback_name(series);
                CardKey::named(&card_name)
            }
        };
        let found = self.find_card(&key, series, point, sampled, contents, now)?;
        let Some(card_ref) = found else { return Ok(None) };
        let Some(card) = contents.cards.get_mut(card_ref) else { return Ok(None) };
        card.note_series(series, &self.pipeline);

        let is_per_device = field.row().scope == Scope::Device || field == Field::KernelActive;
        let instance = if is_per_device { clip(series.label("gpu_instance")) } else { "" };
        let profile = clip(series.label("mig_profile"));
        let known_device = card.devices.iter().position(|device| {
            *device.instance == *instance && (instance.is_empty() || *device.profile == *profile)
        });
        let device = match known_device {
            Some(position) => position,
            None if card.devices.len() == MAX_DEVICES => {
                contents.cards.remove(card_ref);
                return self.plan(series, point, sampled, contents, now);
            }
            None => {
                let device = Device {
                    instance: instance.into(),
                    profile: profile.into(),
                    ..Device::default()
                };
                contents.card_memory.take(device.bytes(), self.max_card_bytes, now)?;
                card.devices.push(device);
                card.devices.len() - 1
            }
        };
        let target = Target { card: card_ref, device: device as u8, field, reading: reading as u8 };
        Ok(Some(Route::Device(target)))
    }

    /// Finds a series' card, or adds it. Returns `None` if the series may yet turn out to be about
    /// another card with the same UUID, or if the card is unknown and `point` is a stale marker,
    /// which does not show that the card exists.
    fn find_card(
        &self,
        key: &CardKey<'_>,
        series: SeriesView<'_>,
        point: Point<'_>,
        sampled: Timestamp,
        contents: &mut Contents,
        now: Seconds,
    ) -> Result<Option<CardRef>, NoRoom> {
        let Contents { cards, card_memory, .. } = contents;
        if point.is_stale() && !cards.contains(key) {
            return Ok(None);
        }
        // Check that there is memory for the labels that identify the card. The table of cards
        // copies them for a new card, and for a known card that appears in a new location.
        let mut key_bytes = 0;
        if !cards.has_seen(key) {
            key_bytes = CardTable::<Card>::max_bytes_for(key);
            card_memory.check(key_bytes, self.max_card_bytes, now)?;
        }
        let found = cards.find_or_insert(key, sampled, |_| {
            if point.is_stale() {
                return None;
            }
            let card = Card::new(series, now);
            let bytes = card.heap_bytes() + CardTable::<Card>::max_bytes_for(key);
            // New cards may fill only three quarters of the memory limit for cards. The rest is
            // kept for the holders and verdicts of the cards that are already shown.
            card_memory.take(bytes, self.max_card_bytes / 4 * 3, now).ok()?;
            key_bytes = 0;
            Some(card)
        });
        let Some(found) = found else {
            return if point.is_stale() { Ok(None) } else { Err(NoRoom) };
        };
        card_memory.bytes += key_bytes;
        Ok(if found.is_provisional { None } else { Some(found.card) })
    }

    /// Stores one point where its `route` says.
    #[inline]
    fn apply(
        &self,
        route: Route,
        point: Point<'_>,
        sampled: Timestamp,
        store: &Store,
        contents: &mut Contents,
        now: Seconds,
    ) -> Result<(), NoRoom> {
        let target = match route {
            Route::Ignored => return Ok(()),
            Route::Refused { .. } => return Err(NoRoom),
            Route::Usage(kind) => return self.add_usage(kind, point, store, contents, now),
            Route::Device(target) => target,
        };
        let Some(card) = contents.cards.sampled(target.card, sampled) else { return Ok(()) };
        let value = point.number().and_then(|value| target.field.row().accept(value));
        if value.is_some() {
            card.last_seen = now;
        }
        let device = &mut card.devices[usize::from(target.device)];
        if let Some(reading) = device.readings.get_mut(usize::from(target.reading)) {
            *reading = match value {
                Some(value) => Reading { value: value as f32, last_seen: now },
                None => Reading::default(),
            };
            return Ok(());
        }

        let Some(value) = value.filter(|&value| value > 0.0) else {
            end_info_series(device, point);
            return Ok(());
        };
        if let Some(info) = device.info.iter_mut().find(|info| info.series == point.series) {
            info.value = value;
            info.last_seen = now;
            info.has_ended = false;
            return Ok(());
        }
        let Target { field, .. } = target;
        let labels = InfoSeries::kept_labels(field, store.view(point.series), &self.tenant_label);
        let new = InfoSeries {
            field,
            series: point.series,
            labels,
            value,
            last_seen: now,
            has_ended: false,
        };
        add_info_series(device, new, |bytes| {
            contents.card_memory.take(bytes, self.max_card_bytes, now)
        })
    }

    /// Adds a point of a usage counter to the pipeline's totals.
    fn add_usage(
        &self,
        kind: UsageKind,
        point: Point<'_>,
        store: &Store,
        contents: &mut Contents,
        now: Seconds,
    ) -> Result<(), NoRoom> {
        let totals = contents.usage.entry(self.pipeline.clone());
        let totals = totals.or_insert_with(|| UsageTotals::new(now));
        if !point.is_stale() {
            let time = Seconds::try_from(point.time.millis() / 1000).unwrap_or(now);
            totals.started = totals.started.min(time);
        }
        let series = store.view(point.series);
        totals.observe(kind, series, &self.tenant_label, point.number(), now, |bytes| {
            contents.usage_memory.take(bytes, self.max_usage_bytes, now)
        })
    }
}

/// Ends the allocation, verdict or XID count of a point that has no value above 0. A fault that is
/// ended by a stale marker is kept, in case its whole card has fallen silent.
fn end_info_series(device: &mut Device, point: Point<'_>) {
    device.info.retain_mut(|info| {
        if info.series != point.series {
            return true;
        }
        info.has_ended = true;
        info.is_fault() && point.is_stale()
    });
}

/// Adds an allocation, verdict or XID count to a device. It replaces a series with the same kept
/// labels, since two pipelines or two sources may report the same thing.
fn add_info_series(
    device: &mut Device,
    new: InfoSeries,
    take_memory: impl FnOnce(usize) -> Result<(), NoRoom>,
) -> Result<(), NoRoom> {
    let is_same = |info: &&mut InfoSeries| info.field == new.field && info.labels == new.labels;
    if let Some(same) = device.info.iter_mut().find(is_same) {
        *same = new;
        return Ok(());
    }
    if device.info.len() >= MAX_INFO_SERIES {
        return Err(NoRoom);
    }
    take_memory(new.bytes())?;
    device.info.reserve_exact(1);
    device.info.push(new);
    Ok(())
}
