//! A value that owns its buckets, and can be added to.

use std::ops::RangeInclusive;

use crate::{Buckets, ExponentialHistogram, Histogram, Number, Stats, Value};

/// From the first exponential bucket of a sign to its last. The SDKs keep 160.
const MAX_SPAN: usize = 320;

pub(super) enum Amount {
    Number(Number),
    Explicit(Box<Explicit>),
    Exponential(Box<Exponential>),
}

pub(super) struct Explicit {
    stats: Stats,
    bounds: Box<[f64]>,
    counts: Box<[u64]>,
}

pub(super) struct Exponential {
    /// Without its buckets.
    head: ExponentialHistogram<'static>,
    /// Positive, then negative.
    sides: [Side; 2],
}

#[derive(Default)]
struct Side {
    offset: i32,
    counts: Vec<u64>,
}

fn add_stats(own: &mut Stats, more: Stats) {
    // An empty interval has no sum or extremes to give. Otherwise, one unknown part spoils them.
    if own.count == 0 {
        *own = more;
    } else if more.count > 0 {
        *own = Stats {
            count: own.count.saturating_add(more.count),
            sum: own.sum.zip(more.sum).map(|(a, b)| (a + b).clamp(f64::MIN, f64::MAX)),
            min: own.min.zip(more.min).map(|(a, b)| a.min(b)),
            max: own.max.zip(more.max).map(|(a, b)| a.max(b)),
        };
    }
}

/// The buckets that are not empty, by their index once each 2^`steps` of them are joined.
fn filled(side: Buckets<'_>, steps: u32) -> impl Iterator<Item = (i32, u64)> {
    let all = (side.offset..=i32::MAX).zip(side.counts.iter().copied());
    all.filter(|&(_, count)| count > 0).map(move |(index, count)| (index >> steps.min(31), count))
}

impl Side {
    fn buckets(&self) -> Buckets<'_> {
        Buckets { offset: self.offset, counts: &self.counts }
    }

    /// The indexes that it would need to take `more`. Each is coarsened by its own `steps`.
    fn range(&self, more: Buckets<'_>, steps: [u32; 2]) -> Option<RangeInclusive<i32>> {
        let indexes = filled(self.buckets(), steps[0]).chain(filled(more, steps[1]));
        let ends = indexes.map(|(at, _)| (at, at)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        ends.map(|(first, last)| first..=last)
    }

    fn add(&mut self, more: Buckets<'_>, steps: [u32; 2]) {
        let Some(range) = self.range(more, steps) else { return };
        let (offset, length) = (*range.start(), range.count());
        if steps[0] > 0 || (offset, length) != (self.offset, self.counts.len()) {
            let old = std::mem::replace(self, Self { offset, counts: vec![0; length] });
            self.raise(old.buckets(), steps[0]);
        }
        self.raise(more, steps[1]);
    }

    fn raise(&mut self, by: Buckets<'_>, steps: u32) {
        for (index, count) in filled(by, steps) {
            let own = &mut self.counts[index.abs_diff(self.offset) as usize];
            *own = own.saturating_add(count);
        }
    }
}

impl Exponential {
    /// Takes the finest scale that both have and at which the buckets fit. Joining them is exact.
    fn add(&mut self, more: &ExponentialHistogram<'_>) {
        let theirs = [more.positive, more.negative].map(Option::unwrap_or_default);
        let is_empty = |side: Buckets<'_>| filled(side, 0).next().is_none();
        // The scale of a histogram with no buckets means nothing.
        let scale = if self.sides.iter().all(|side| side.counts.is_empty()) {
            more.scale
        } else if theirs.into_iter().all(is_empty) {
            self.head.scale
        } else {
            self.head.scale.min(more.scale)
        };
        let steps = |extra: u32| {
            [self.head.scale, more.scale].map(|own| own.abs_diff(scale).saturating_add(extra))
        };
        let fits = |&extra: &u32| {
            let ranges =
                self.sides.iter().zip(theirs).filter_map(|(a, b)| a.range(b, steps(extra)));
            ranges.into_iter().all(|range| range.end().abs_diff(*range.start()) < MAX_SPAN as u32)
        };
        let extra = (0..31).find(fits).unwrap_or(31);
        let steps = steps(extra);
        self.sides.iter_mut().zip(theirs).for_each(|(own, more)| own.add(more, steps));
        self.head.scale = scale.saturating_sub_unsigned(extra);
        self.head.zero_count = self.head.zero_count.saturating_add(more.zero_count);
        add_stats(&mut self.head.stats, more.stats);
    }
}

impl Amount {
    pub(super) fn of(value: Value<'_>) -> Self {
        match value {
            Value::Histogram(Histogram { stats, bounds, counts }) => {
                let (bounds, counts) = (bounds.into(), counts.into());
                Self::Explicit(Box::new(Explicit { stats, bounds, counts }))
            }
            Value::Exponential(first) => {
                let head = ExponentialHistogram {
                    zero_threshold: first.zero_threshold,
                    ..Default::default()
                };
                let mut own = Exponential { head, sides: Default::default() };
                own.add(&first);
                Self::Exponential(Box::new(own))
            }
            Value::Number(number) => Self::Number(number),
            Value::None | Value::Summary(_) => Self::Number(Number::Int(0)),
        }
    }

    /// False, with nothing changed, if `value` has other buckets.
    pub(super) fn add(&mut self, value: Value<'_>) -> bool {
        match (self, value) {
            (Self::Number(own), Value::Number(more)) => {
                *own = match (*own, more) {
                    (Number::Int(a), Number::Int(b)) if let Some(sum) = a.checked_add(b) => {
                        Number::Int(sum)
                    }
                    (a, b) => Number::Double((a.as_f64() + b.as_f64()).clamp(f64::MIN, f64::MAX)),
                };
            }
            (Self::Explicit(own), Value::Histogram(more))
                if *own.bounds == *more.bounds && own.counts.len() == more.counts.len() =>
            {
                add_stats(&mut own.stats, more.stats);
                for (count, &by) in own.counts.iter_mut().zip(more.counts) {
                    *count = count.saturating_add(by);
                }
            }
            (Self::Exponential(own), Value::Exponential(more))
                if own.head.zero_threshold == more.zero_threshold =>
            {
                own.add(&more);
            }
            _ => return false,
        }
        true
    }

    pub(super) fn value(&self) -> Value<'_> {
        match self {
            Self::Number(number) => Value::Number(*number),
            Self::Explicit(own) => Value::Histogram(Histogram {
                stats: own.stats,
                bounds: &own.bounds,
                counts: &own.counts,
            }),
            Self::Exponential(own) => {
                let [positive, negative] = own
                    .sides
                    .each_ref()
                    .map(|side| (!side.counts.is_empty()).then(|| side.buckets()));
                Value::Exponential(ExponentialHistogram { positive, negative, ..own.head })
            }
        }
    }

    /// What it can grow to on the heap. Adding to it does not change this.
    pub(super) fn most_bytes(&self) -> usize {
        match self {
            Self::Number(_) => 0,
            Self::Explicit(own) => {
                size_of::<Explicit>() + 8 * (own.bounds.len() + own.counts.len())
            }
            Self::Exponential(_) => size_of::<Exponential>() + 8 * 2 * MAX_SPAN,
        }
    }
}
