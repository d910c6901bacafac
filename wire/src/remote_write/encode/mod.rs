//! Batches to chunks in the queued layout, translating OTLP on the way.

mod exemplars;
mod fragment;
mod native;
mod out;
mod packed;
mod review;
mod series;

use std::cell::Cell;
use std::sync::LazyLock;

use fragment::{Fragment, Recent, put_label};
use gpupipe_model::cumulative::{Accumulator, Added, OnGap};
use gpupipe_model::store::{AttrsId, MetricId, OriginId, SeriesId, SeriesKey, Store};
use gpupipe_model::{Batch, NAME_LABEL, Point, Timestamp};
use out::{Head, Out};
use packed::Packed;
pub use review::Review;
use series::{Name, Writer};

use crate::cache::Cache;
use crate::compress::Part;
use crate::translate::{self, LabelStyle, Options, TARGET_INFO, Unsupported};
use crate::{CHUNK_BYTES, Chunk, Encoder, Rejections};

/// Series whose labels are fetched from memory together.
const AHEAD: usize = 128;

/// What is written beside samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    /// Start times and custom bounds, and the metadata in each series.
    pub for_v2: bool,
    /// Each family's type, help and unit.
    pub metadata: bool,
    /// Exemplars.
    pub exemplars: bool,
    /// Exponential histograms, which are otherwise left out.
    pub native_histograms: bool,
}

/// A resource's `target_info` series, and the time at which it last went out.
struct Target {
    labels: Option<Fragment>,
    written: Timestamp,
}

/// Writes remote write, in the queued layout.
pub struct RemoteWriteEncoder {
    options: Options,
    extras: Extras,
    names: Cache<(MetricId, u32), Result<Name, Unsupported>>,
    labels: Cache<(OriginId, AttrsId, LabelStyle), Fragment>,
    recent: Recent,
    targets: Cache<translate::TargetKey, Target>,
    totals: Accumulator,
    writer: Writer,
    /// Sweeps so far. 1.0's metadata goes out once between two of them.
    round: u32,
    /// The marks in names and labels are places in this one's output.
    packed: Option<Box<Packed>>,
}

impl RemoteWriteEncoder {
    /// An encoder of plain 1.0 samples, with nothing cached.
    pub fn new(options: Options) -> Self {
        Self::with_extras(options, Extras::default())
    }

    /// One that writes `extras` too.
    pub fn with_extras(options: Options, extras: Extras) -> Self {
        let (names, labels, recent, targets, writer) = Default::default();
        let totals = Accumulator::new(OnGap::Restart).in_millis();
        Self {
            options,
            extras,
            names,
            labels,
            recent,
            targets,
            totals,
            writer,
            round: 0,
            packed: None,
        }
    }

    #[inline(always)]
    fn put_point(
        &mut self,
        out: &mut impl Out,
        (point, key): (&Point<'_>, SeriesKey),
        store: &Store,
        now: Timestamp,
    ) -> Result<(), Unsupported> {
        let Self { options, extras, names, labels, recent, totals, writer, .. } = self;
        translate::check(point)?;
        let name = names.get((key.metric, store.metrics.revision(key.metric)), store, || {
            let name = Name::new(&store.metrics[key.metric], *options, *extras);
            let size = name.as_ref().map_or(0, Name::size);
            (name, size)
        });
        let name = name.as_mut().map_err(|why| *why)?;
        let translated = || {
            let labels = translate::labels(&store.view(point.series), name.style, *options);
            let fragment = Fragment::new(&labels, name.style);
            let size = fragment.lend().size();
            (fragment, size)
        };
        let labels = match name.style {
            LabelStyle::Verbatim => recent.get((point.series, key), store),
            style => labels.get((key.origin, key.attrs, style), store, translated).lend(),
        };
        if name.is_delta {
            let Added { point: total, restarted_after } = totals.add(point, store, now)?;
            if let Some(last) = restarted_after {
                // A trial, so that no 0 is written for a total that cannot be.
                writer.put(&mut Vec::new(), &total, name, labels)?;
                writer.put_zero(out, (&total, last), name, labels)?;
            }
            writer.put(out, &total, name, labels)?;
        } else {
            writer.put(out, point, name, labels)?;
        }
        name.describe(out, self.round);
        Ok(())
    }

    /// Writes `origin`'s `target_info`, unless it has gone out for this time or a later one.
    fn put_target(&mut self, out: &mut impl Out, origin: OriginId, time: Timestamp, store: &Store) {
        let origin = &store.origins[origin];
        let target = self.targets.get(translate::TargetKey::of(origin), store, || {
            let labels = translate::target_info(origin);
            let labels = labels.map(|labels| Fragment::new(&labels, LabelStyle::Number));
            let size = labels.as_ref().map_or(0, |own| own.lend().size());
            (Target { labels, written: Timestamp(0) }, size)
        });
        if let Some(labels) = &target.labels
            && time.millis() > target.written.millis()
        {
            target.written = time;
            let head =
                Head { labels: labels.lend(), name: (&TARGET_NAME, &Cell::default()), bound: &[] };
            out.put_series(head, Some((time.millis(), 1.0)), &[]);
        }
    }

    /// `emit` must empty `out`, and is told how many points that has.
    fn write<O: Out>(
        &mut self,
        (batch, store): (&Batch, &Store),
        out: &mut O,
        mut emit: impl FnMut(&mut O, u64),
    ) -> Rejections {
        let (mut rejections, now) = (Rejections::default(), Timestamp::now());
        let (mut points, mut described) = (0, None);
        for (row, point) in batch.iter().enumerate() {
            if row % AHEAD == 0 {
                store.expect_views(&batch.series()[row..batch.len().min(row + AHEAD)]);
            }
            if out.plain_size() >= CHUNK_BYTES {
                emit(out, std::mem::take(&mut points));
                self.recent.clear();
            }
            let key = store.key(point.series);
            if let Err(why) = self.put_point(out, (&point, key), store, now) {
                why.count(&store.metrics[key.metric], &mut rejections);
                continue;
            }
            points += 1;
            if self.options.target_info() && described != Some((key.origin, point.time)) {
                described = Some((key.origin, point.time));
                self.put_target(out, key.origin, point.time, store);
            }
        }
        self.recent.clear();
        if points > 0 {
            emit(out, points);
        }
        rejections
    }
}

/// The name label of `target_info`.
static TARGET_NAME: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut field = Vec::new();
    put_label(&mut field, NAME_LABEL, &[TARGET_INFO]);
    field
});

impl Encoder for RemoteWriteEncoder {
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections {
        let emit = |out: &mut Vec<u8>, points| emit(Chunk { bytes: std::mem::take(out), points });
        self.write((batch, store), &mut Vec::new(), emit)
    }

    fn encode_snappy(
        &mut self,
        batch: &Batch,
        store: &Store,
        emit: &mut dyn FnMut(Part, u64),
    ) -> Option<Rejections> {
        // The help text in each series would not be compressed.
        if self.extras.for_v2 {
            return None;
        }
        let mut packed = self.packed.take().unwrap_or_default();
        let emit = |out: &mut Packed, points| emit(out.finish(), points);
        let rejections = self.write((batch, store), &mut *packed, emit);
        self.packed = Some(packed);
        Some(rejections)
    }

    fn sweep(&mut self) {
        self.names.sweep();
        self.labels.sweep();
        self.targets.sweep();
        self.totals.expire(Timestamp::now());
        (self.round, self.writer) = (self.round.wrapping_add(1), Writer::default());
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.totals.holds(keep);
    }

    fn totals(&mut self) -> Option<&mut Accumulator> {
        Some(&mut self.totals)
    }
}
