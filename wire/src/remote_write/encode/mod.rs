//! Encodes batches as chunks in the queued layout, translating OTLP metrics to Prometheus's form.

mod exemplars;
mod extras;
mod fragment;
mod metric;
mod native;
mod output;
mod recompress;
mod series;
mod snappy_output;

use std::cell::Cell;
use std::sync::LazyLock;

pub use extras::Extras;
use fragment::{ChunkLabels, Fragment, put_label};
use gpupipe_model::cumulative::{Accumulator, Added, OnGap, with_zero};
use gpupipe_model::store::{AttrsId, MetricId, OriginId, SeriesId, SeriesKey, Store};
use gpupipe_model::{Batch, NAME_LABEL, Point, Timestamp};
use metric::MetricEncoding;
use output::{Output, Sample, SeriesLabels};
pub use recompress::Recompressor;
use series::Writer;
use snappy_output::SnappyOutput;

use crate::cache::Cache;
use crate::compress::Part;
use crate::limits::CHUNK_BYTES;
use crate::translate::{self, LabelStyle, Options, TARGET_INFO, Unsupported};
use crate::{Chunk, Encoder, Rejections};

/// The number of series whose labels are prefetched from memory together.
const PREFETCH_SERIES: usize = 128;

/// A resource's `target_info` series.
struct TargetInfo {
    /// The encoded labels of the `target_info` series, or `None` if the resource needs no such
    /// series.
    labels: Option<Fragment>,
    /// The time of the series' last sample.
    written: Timestamp,
}

/// Encodes batches for remote write, in the [queued layout](crate::remote_write#the-queued-layout).
pub struct RemoteWriteEncoder {
    options: Options,
    extras: Extras,
    /// How each metric is written, by its id and revision.
    metrics: Cache<(MetricId, u32), Result<MetricEncoding, Unsupported>>,
    /// The encoded label sets that needed translating from OTLP.
    labels: Cache<(OriginId, AttrsId, LabelStyle), Fragment>,
    chunk_labels: ChunkLabels,
    targets: Cache<translate::TargetKey, TargetInfo>,
    /// The running totals of delta series.
    totals: Accumulator,
    /// The time that the caller has set.
    now: Option<Timestamp>,
    writer: Writer,
    /// The number of sweeps so far. A family's 1.0 metadata is written once between two sweeps.
    sweeps: u32,
    /// The snappy output. It is kept between batches, because the cached names and label sets hold
    /// positions in it.
    snappy: Option<Box<SnappyOutput>>,
}

impl RemoteWriteEncoder {
    /// An encoder that writes plain 1.0 samples.
    pub fn new(options: Options) -> Self {
        Self::with_extras(options, Extras::default())
    }

    /// An encoder that also writes `extras`.
    pub fn with_extras(options: Options, extras: Extras) -> Self {
        Self {
            options,
            extras,
            metrics: Cache::default(),
            labels: Cache::default(),
            chunk_labels: ChunkLabels::default(),
            targets: Cache::default(),
            totals: Accumulator::new(OnGap::Restart).in_millis(),
            now: None,
            writer: Writer::default(),
            sweeps: 0,
            snappy: None,
        }
    }

    #[inline(always)]
    fn put_point(
        &mut self,
        out: &mut impl Output,
        point: &Point<'_>,
        key: SeriesKey,
        store: &Store,
        now: Timestamp,
    ) -> Result<(), Unsupported> {
        let Self { options, extras, metrics, labels, chunk_labels, totals, writer, .. } = self;
        translate::check(point)?;
        let encoding = metrics.get((key.metric, store.metrics.revision(key.metric)), store, || {
            let encoding = MetricEncoding::new(&store.metrics[key.metric], *options, *extras);
            let size = encoding.as_ref().map_or(0, MetricEncoding::size);
            (encoding, size)
        });
        let encoding = encoding.as_mut().map_err(|error| *error)?;
        let translated = || {
            let labels = translate::labels(&store.view(point.series), encoding.style, *options);
            let fragment = Fragment::new(&labels, encoding.style);
            let size = fragment.borrowed().size();
            (fragment, size)
        };
        let labels = match encoding.style {
            LabelStyle::Verbatim => chunk_labels.get(point.series, key, store),
            style => labels.get((key.origin, key.attrs, style), store, translated).borrowed(),
        };
        if encoding.is_delta {
            let Added { point: total, zero_time, .. } = totals.add(point, store, now)?;
            if let Some(time) = zero_time {
                // Encode the total to a scratch buffer first, so that no 0 is written for a total
                // that is then rejected.
                writer.put(&mut Vec::new(), &total, encoding, labels)?;
                with_zero(&total, time, |zero| writer.put(out, &zero, encoding, labels))?;
            }
            writer.put(out, &total, encoding, labels)?;
        } else {
            writer.put(out, point, encoding, labels)?;
        }
        encoding.put_metadata(out, self.sweeps);
        Ok(())
    }

    /// Writes `origin`'s `target_info` sample, unless it was already written for this time or a
    /// later one.
    fn put_target(
        &mut self,
        out: &mut impl Output,
        origin: OriginId,
        time: Timestamp,
        store: &Store,
    ) {
        let origin = &store.origins[origin];
        let target = self.targets.get(translate::TargetKey::of(origin), store, || {
            let labels = translate::target_info(origin);
            let labels = labels.map(|labels| Fragment::new(&labels, LabelStyle::Number));
            let size = labels.as_ref().map_or(0, |labels| labels.borrowed().size());
            (TargetInfo { labels, written: Timestamp(0) }, size)
        });
        if let Some(labels) = &target.labels
            && time.millis() > target.written.millis()
        {
            target.written = time;
            let name_position = &Cell::default();
            let series_labels = SeriesLabels {
                labels: labels.borrowed(),
                name: &TARGET_NAME,
                name_position,
                bound: &[],
            };
            out.put_series(series_labels, Some(Sample { millis: time.millis(), value: 1.0 }), &[]);
        }
    }

    /// Writes `batch` to `out`, and calls `emit` with the number of points at the end of each
    /// chunk. `emit` must empty `out`.
    fn write<O: Output>(
        &mut self,
        batch: &Batch,
        store: &Store,
        out: &mut O,
        mut emit: impl FnMut(&mut O, u64),
    ) -> Rejections {
        let mut rejections = Rejections::default();
        let now = self.now.unwrap_or_else(Timestamp::now);
        let mut points = 0;
        let mut last_target_info = None;
        for (row, point) in batch.iter().enumerate() {
            if row % PREFETCH_SERIES == 0 {
                store.prefetch_views(&batch.series()[row..batch.len().min(row + PREFETCH_SERIES)]);
            }
            if out.plain_size() >= CHUNK_BYTES {
                emit(out, std::mem::take(&mut points));
                self.chunk_labels.clear();
            }
            let key = store.key(point.series);
            if let Err(error) = self.put_point(out, &point, key, store, now) {
                error.count(&store.metrics[key.metric], &mut rejections);
                continue;
            }
            points += 1;
            if self.options.target_info() && last_target_info != Some((key.origin, point.time)) {
                last_target_info = Some((key.origin, point.time));
                self.put_target(out, key.origin, point.time, store);
            }
        }
        self.chunk_labels.clear();
        if points > 0 {
            emit(out, points);
        }
        rejections
    }
}

/// The encoded `__name__` label of `target_info`.
static TARGET_NAME: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut field = Vec::new();
    put_label(&mut field, NAME_LABEL, &[TARGET_INFO]);
    field
});

impl Encoder for RemoteWriteEncoder {
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections {
        let emit = |out: &mut Vec<u8>, points| emit(Chunk { bytes: std::mem::take(out), points });
        self.write(batch, store, &mut Vec::new(), emit)
    }

    fn encode_snappy(
        &mut self,
        batch: &Batch,
        store: &Store,
        emit: &mut dyn FnMut(Part, u64),
    ) -> Option<Rejections> {
        // Do not write snappy directly for remote write 2.0. Its chunks repeat the help text in
        // each series, and the direct snappy writer would not compress that.
        if self.extras.for_v2 {
            return None;
        }
        let mut snappy = self.snappy.take().unwrap_or_default();
        let emit = |out: &mut SnappyOutput, points| emit(out.finish(), points);
        let rejections = self.write(batch, store, &mut *snappy, emit);
        self.snappy = Some(snappy);
        Some(rejections)
    }

    fn set_time(&mut self, now: Timestamp) {
        self.now = Some(now);
    }

    fn sweep(&mut self) {
        self.metrics.sweep();
        self.labels.sweep();
        self.targets.sweep();
        self.sweeps = self.sweeps.wrapping_add(1);
        self.writer = Writer::default();
    }

    fn holds(&self, keep: &mut dyn FnMut(SeriesId)) {
        self.totals.holds(keep);
    }

    fn totals(&mut self) -> Option<&mut Accumulator> {
        Some(&mut self.totals)
    }
}
