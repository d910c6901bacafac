//! A remote write request that has been read into a batch, and the interning of its series. Both
//! versions share this code.
use gpupipe_model::store::{SeriesId, SeriesKey, Store};
use gpupipe_model::{Batch, Origin, Point, Timestamp};

use super::exemplars::Exemplars;
use super::native;
use super::raw::{DistinctParts, NumberedSeries, PointKind, RawSeries, Run};
use super::resolve::{SeriesResolver, describe_family};
use super::symbols::Symbols;
use super::time::{reject_time, start_time};
use crate::Rejections;
use crate::error::Result;
use crate::limits::Cost;
use crate::proto::{Fields, each_field};
use crate::rejections::MALFORMED;
use crate::remote_write::counts::Counts;

/// What was accepted of a request, counted as the protocol's response counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Accepted {
    /// The samples, histograms and exemplars that were accepted.
    pub written: Counts,
    /// Exemplars that were invalid, over the limit, or of a series that has no point in the
    /// request.
    pub dropped_exemplars: u64,
}

/// A request whose points are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Request<'a> {
    runs: Vec<Run>,
    pub(super) parts: DistinctParts<'a>,
    /// The symbol table of a 2.0 request. `None` for 1.0.
    pub(super) symbols: Option<Symbols<'a>>,
    /// The part of a 1.0 body from its first metadata to its last.
    pub(super) metadata: &'a [u8],
    exemplars: Exemplars<'a>,
    histograms: native::Reader,
    rejections: Rejections,
    pub(super) cost: Cost,
}

impl<'a> Request<'a> {
    pub(super) fn new(symbols: Option<Symbols<'a>>, batch: &Batch) -> Self {
        Self { symbols, cost: Cost::of(batch), ..Self::default() }
    }

    /// Reads a sample into `batch`. `created` is the series' start time in 2.0, and `None` in 1.0.
    #[inline(always)]
    pub(super) fn read_sample(
        &mut self,
        bytes: &[u8],
        created: Option<i64>,
        batch: &mut Batch,
    ) -> Result<()> {
        self.cost.add(0)?;
        let mut value = 0.0;
        let mut millis = 0;
        let mut start = 0;
        let mut fields = Fields(bytes);
        while let Some((number, field)) = fields.next()? {
            match number {
                1 => value = field.double()?,
                2 => millis = field.varint()? as i64,
                3 if created.is_some() => start = field.varint()? as i64,
                _ => {}
            }
        }
        match Timestamp::from_millis(millis) {
            Some(time) if !bytes.is_empty() => {
                let start = start_time(start, created, time);
                batch.push(Point { start, ..Point::sample(SeriesId::PENDING, time, value) });
            }
            _ => reject_time(millis, &mut self.rejections),
        }
        Ok(())
    }

    /// Records that the last `points` samples belong to one series, whose labels take `size` bytes
    /// when written out.
    #[inline]
    pub(super) fn end_samples(
        &mut self,
        series: impl FnOnce(&mut DistinctParts<'a>) -> NumberedSeries,
        points: usize,
        size: usize,
    ) -> Result<()> {
        if points > 0 {
            self.cost.expand(points.saturating_mul(size))?;
            let series = series(&mut self.parts);
            self.runs.push(Run { series, points: points as u32, point_kind: PointKind::Sample });
        }
        Ok(())
    }

    /// Reads the native histograms and exemplars of the series in `bytes`. Most series have
    /// neither.
    #[cold]
    pub(super) fn read_histograms_and_exemplars(
        &mut self,
        series: RawSeries<'a>,
        bytes: &'a [u8],
        size: usize,
        created: Option<i64>,
        batch: &mut Batch,
    ) -> Result<()> {
        let Self { runs, parts, symbols, exemplars, histograms, rejections, cost, .. } = self;
        let [histogram_field, exemplar_field] = if symbols.is_some() { [3, 4] } else { [4, 3] };
        each_field(bytes, histogram_field, |field| {
            cost.add(size)?;
            if let Some((point_kind, point)) =
                histograms.read(field.bytes()?, created, cost, rejections)?
            {
                batch.push(point);
                runs.push(Run { series: parts.number(series, false), points: 1, point_kind });
            }
            Ok(())
        })?;
        each_field(bytes, exemplar_field, |field| {
            cost.add(size)?;
            exemplars.read(series, field.bytes()?, symbols.as_ref());
            Ok(())
        })
    }

    /// Counts all points of the series in `bytes` as rejected, and its exemplars as dropped.
    #[cold]
    pub(super) fn reject_series(
        &mut self,
        bytes: &[u8],
        cause: impl std::fmt::Display,
    ) -> Result<()> {
        let exemplar_field = if self.symbols.is_some() { 4 } else { 3 };
        let mut points = 0;
        let mut fields = Fields(bytes);
        while let Some((number, _)) = fields.next()? {
            if let 2..=4 = number {
                self.cost.add(0)?;
                if number == exemplar_field {
                    self.exemplars.dropped += 1;
                } else {
                    points += 1;
                }
            }
        }
        if points > 0 {
            self.rejections.add(MALFORMED, points, cause);
        }
        Ok(())
    }
}

impl Request<'_> {
    /// Gives each point in `batch` its series id, and removes the points whose labels are not
    /// valid.
    pub fn intern(self, batch: &mut Batch, store: &mut Store) -> Rejections {
        self.intern_counting(batch, store).0
    }

    /// Like [`intern`](Self::intern), and also counts what was accepted.
    pub fn intern_counting(self, batch: &mut Batch, store: &mut Store) -> (Rejections, Accepted) {
        let Self { runs, parts, symbols, metadata, exemplars, mut rejections, .. } = self;
        // Malformed metadata rejects no sample: the family just stays untyped.
        each_field(metadata, 3, |family| {
            describe_family(family.bytes()?, store).ok();
            Ok(())
        })
        .ok();
        let origin = store.origins.intern(Origin::default());
        let is_v1 = symbols.is_none();
        let label_sets = parts.label_sets.len();
        let mut resolver = SeriesResolver::new(symbols, parts);
        if is_v1 {
            resolver.find_usual_labels(store);
        }
        // Prefetch the series if few of them share a label set, because such requests are seldom in
        // the store's order.
        if is_v1 && label_sets > runs.len() / 4 {
            let key = |run| {
                let (metric, attrs) = resolver.resolve(run, store).ok()?;
                Some(SeriesKey { metric, origin, attrs })
            };
            let plain = runs.iter().filter(|run| run.point_kind == PointKind::Sample);
            let keys: Vec<_> = plain.filter_map(key).collect();
            store.prefetch_keys(keys.into_iter());
        }
        let mut runs = runs.iter();
        let mut taken = Accepted::default();
        let mut current = None;
        let mut left = 0;
        batch.assign(|| {
            if left == 0 {
                let run = runs.next()?;
                left = run.points;
                current = match resolver.resolve(run, store) {
                    Ok((metric, attrs)) => {
                        if run.point_kind != PointKind::Sample {
                            taken.written.histograms += 1;
                        }
                        Some(store.series(SeriesKey { metric, origin, attrs }))
                    }
                    Err(error) => {
                        rejections.add(MALFORMED, left.into(), error);
                        None
                    }
                };
            }
            left -= 1;
            current
        });
        taken.written.samples = batch.len() as u64 - taken.written.histograms;
        let all_exemplars = exemplars.total();
        taken.written.exemplars = exemplars.attach(&mut resolver, batch, store);
        taken.dropped_exemplars = all_exemplars - taken.written.exemplars;
        (rejections, taken)
    }
}
