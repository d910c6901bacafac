//! Both versions of a request, as far as they are alike.
//!
//! Broken protobuf and passed limits refuse the whole request. Whatever else is wrong costs only its
//! point or its series. An entry that gives no point takes no memory.

mod exemplars;
mod intern;
mod native;
mod one;
mod two;

use exemplars::Exemplars;
use gpupipe_model::store::SeriesId;
use gpupipe_model::{Batch, Point, Timestamp};
pub use one::decode;
pub(super) use one::read_label;
use two::Symbols;
pub use two::decode_v2;

use crate::distinct::Distinct;
use crate::outcome::Cost;
use crate::proto::{Fields, each_field};
use crate::{DecodeError, Rejections};

type Result<T> = std::result::Result<T, DecodeError>;

const NO_NAME: &str = "a series has no __name__";

/// A series' name and labels, as they were sent.
#[derive(Clone, Copy)]
struct Raw<'a> {
    /// In 1.0 the content of the name label; in 2.0 the name.
    name: &'a [u8],
    /// In 1.0 the label fields on either side of the name, which together are the same for all of a
    /// GPU's metrics. In 2.0 the fields with the references, and the metadata.
    rest: [&'a [u8]; 2],
}

/// What kind of point, which decides the kind of its metric.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Sample,
    Exponential,
    Custom,
    /// A native histogram's stale marker, which does not tell which of the two it ends.
    Marker,
}

/// The `rest` of a [`Raw`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Rest<'a> {
    sides: [&'a [u8]; 2],
    /// They are 1.0's labels, with no other field among them.
    is_solid: bool,
}

/// The names and labels of a request.
#[derive(Default)]
struct Parts<'a> {
    names: Distinct<&'a [u8]>,
    rests: Distinct<Rest<'a>>,
}

/// A [`Raw`], by its numbers in [`Parts`].
#[derive(Clone, Copy)]
struct Numbered {
    name: u32,
    rest: u32,
}

impl<'a> Parts<'a> {
    #[inline]
    fn number(&mut self, Raw { name, rest: sides }: Raw<'a>, is_solid: bool) -> Numbered {
        let rest = Rest { sides, is_solid };
        let rest = if is_solid { self.rests.number(rest) } else { self.rests.push(rest) };
        Numbered { name: self.names.number(name), rest }
    }

    fn raw(&self, Numbered { name, rest }: Numbered) -> Raw<'a> {
        Raw { name: self.names.get(name), rest: self.rests.get(rest).sides }
    }
}

/// Consecutive points of the batch.
struct Run {
    series: Numbered,
    points: u32,
    shape: Shape,
}

/// What became of a request, in the protocol's own terms.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Taken {
    pub written: super::Counts,
    /// Not valid, over the limit, or of a series that has no point in the request.
    pub dropped_exemplars: u64,
}

/// A request whose points are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Request<'a> {
    runs: Vec<Run>,
    parts: Parts<'a>,
    /// Only 2.0 has them.
    symbols: Option<Symbols<'a>>,
    /// The part of a 1.0 body from its first metadata to its last.
    metadata: &'a [u8],
    exemplars: Exemplars<'a>,
    histograms: native::Reader,
    rejections: Rejections,
    cost: Cost,
}

impl<'a> Request<'a> {
    fn new(symbols: Option<Symbols<'a>>, batch: &Batch) -> Self {
        Self { symbols, cost: Cost::of(batch), ..Self::default() }
    }

    /// `created` is the series' own start time in 2.0, and `None` in 1.0.
    #[inline(always)]
    fn read_sample(&mut self, bytes: &[u8], created: Option<i64>, batch: &mut Batch) -> Result<()> {
        self.cost.add(0)?;
        let (mut value, mut millis, mut start) = (0.0, 0, 0);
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

    /// Closes a series' samples. `size` is that of its labels, written out.
    #[inline]
    fn end_samples(
        &mut self,
        series: impl FnOnce(&mut Parts<'a>) -> Numbered,
        points: usize,
        size: usize,
    ) -> Result<()> {
        if points > 0 {
            self.cost.expand(points.saturating_mul(size))?;
            let series = series(&mut self.parts);
            self.runs.push(Run { series, points: points as u32, shape: Shape::Sample });
        }
        Ok(())
    }

    /// Reads the native histograms and exemplars of a series, which most don't have.
    #[cold]
    fn read_rest(
        &mut self,
        series: Raw<'a>,
        (bytes, size): (&'a [u8], usize),
        created: Option<i64>,
        batch: &mut Batch,
    ) -> Result<()> {
        let Self { runs, parts, symbols, exemplars, histograms, rejections, cost, .. } = self;
        let [histogram_field, exemplar_field] = if symbols.is_some() { [3, 4] } else { [4, 3] };
        each_field(bytes, histogram_field, |field| {
            cost.add(size)?;
            if let Some((shape, point)) =
                histograms.read(field.bytes()?, created, cost, rejections)?
            {
                batch.push(point);
                runs.push(Run { series: parts.number(series, false), points: 1, shape });
            }
            Ok(())
        })?;
        each_field(bytes, exemplar_field, |field| {
            cost.add(size)?;
            exemplars.read(series, field.bytes()?, symbols.as_ref());
            Ok(())
        })
    }

    /// Counts all that a series holds as lost.
    #[cold]
    fn reject_series(&mut self, bytes: &[u8], cause: impl std::fmt::Display) -> Result<()> {
        let exemplar_field = if self.symbols.is_some() { 4 } else { 3 };
        let (mut points, mut fields) = (0, Fields(bytes));
        while let Some((number, _)) = fields.next()? {
            if let 2..=4 = number {
                self.cost.add(0)?;
                *if number == exemplar_field {
                    &mut self.exemplars.dropped
                } else {
                    &mut points
                } += 1;
            }
        }
        if points > 0 {
            self.rejections.add("malformed", points, cause);
        }
        Ok(())
    }
}

/// A point's own start time, else its series'. One that cannot be true is unknown.
#[inline]
fn start_time(own: i64, created: Option<i64>, time: Timestamp) -> Timestamp {
    let millis = created.map_or(0, |created| if own == 0 { created } else { own });
    Timestamp::from_millis(millis).filter(|&start| start <= time).unwrap_or_default()
}

#[cold]
fn reject_time(millis: i64, rejections: &mut Rejections) {
    let cause = format_args!("{millis} is not a time in milliseconds since 1970");
    rejections.add("bad_timestamp", 1, cause);
}
