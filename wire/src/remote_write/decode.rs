use std::ops::Range;

use gpupipe_pipeline::model::{
    Attribute, Batch, FamilyType, Labels, Metric, NAME_LABEL, Origin, Point, Timestamp,
};
use gpupipe_pipeline::store::{OriginId, SeriesId, SeriesKey, Store};

use crate::outcome::Cost;
use crate::proto::Fields;
use crate::{DecodeError, Rejections, Spelling};

type Result<T> = std::result::Result<T, DecodeError>;

const LABEL_TAG: u8 = 0x0a;
/// How every sender's name label begins.
const NAME_PREFIX: &[u8] = b"\x0a\x08__name__";

/// The raw labels of a series that has points in the batch.
struct Series<'a> {
    /// The content of the name label; empty if there is none.
    name: &'a [u8],
    /// The label fields on either side of it. Together they are the same for all of a GPU's metrics.
    around: [&'a [u8]; 2],
    points: usize,
}

/// A request whose samples are in a batch, and whose series are not yet interned.
#[derive(Default)]
pub struct Request<'a> {
    series: Vec<Series<'a>>,
    metadata: Vec<&'a [u8]>,
    rejections: Rejections,
    cost: Cost,
}

/// Walks a decompressed request into the empty `batch`.
pub fn decode<'a>(body: &'a [u8], batch: &mut Batch) -> Result<Request<'a>> {
    let mut request = Request::default();
    let mut fields = Fields(body);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => request.read_series(field.bytes()?, batch)?,
            3 => {
                request.cost.add(0)?;
                request.metadata.push(field.bytes()?);
            }
            _ => {}
        }
    }
    Ok(request)
}

impl<'a> Request<'a> {
    fn read_series(&mut self, bytes: &'a [u8], batch: &mut Batch) -> Result<()> {
        let first_row = batch.len();
        let (end, mut name) = short_labels(bytes);
        let mut labels = (end > 0).then_some(0..end);
        let mut fields = Fields(&bytes[end..]);
        loop {
            let start = bytes.len() - fields.0.len();
            let Some((number, field)) = fields.next()? else { break };
            match number {
                1 => {
                    let (label, end) = (field.bytes()?, bytes.len() - fields.0.len());
                    labels.get_or_insert(start..end).end = end;
                    if name.is_none() && is_name(label) {
                        name = Some((label, start..end));
                    }
                }
                2 => {
                    self.cost.add(0)?;
                    self.read_sample(field.bytes()?, batch)?;
                }
                4 => self.rejections.add("unsupported", 1, "native histograms are not supported"),
                _ => {}
            }
        }
        let points = batch.len() - first_row;
        if points > 0 {
            // Only now, since labels may also follow the samples.
            self.cost.expand(points.saturating_mul(labels.as_ref().map_or(0, Range::len)))?;
            self.series.push(match name.zip(labels) {
                Some(((name, at), all)) => {
                    let around = [&bytes[all.start..at.start], &bytes[at.end..all.end]];
                    Series { name, around, points }
                }
                None => Series { name: &[], around: [&[], &[]], points },
            });
        }
        Ok(())
    }

    #[inline]
    fn read_sample(&mut self, bytes: &[u8], batch: &mut Batch) -> Result<()> {
        let (mut value, mut millis) = (0.0, 0);
        let mut fields = Fields(bytes);
        while let Some((number, field)) = fields.next()? {
            match number {
                1 => value = field.double()?,
                2 => millis = field.varint()? as i64,
                _ => {}
            }
        }
        match Timestamp::from_millis(millis) {
            Some(time) => batch.push(Point::sample(SeriesId::PENDING, time, value)),
            None => self.rejections.add(
                "bad_timestamp",
                1,
                format_args!("{millis} is not a time in milliseconds since 1970"),
            ),
        }
        Ok(())
    }

    /// Names each point's series, and removes those whose labels are not valid.
    pub fn intern(mut self, batch: &mut Batch, store: &mut Store) -> Rejections {
        for metadata in &self.metadata {
            // Broken metadata costs no sample: the family just stays untyped.
            describe(metadata, store).ok();
        }
        let origin = store.origins.intern(Origin::default());
        let mut spelling = Vec::new();
        let mut all_series = self.series.iter();
        let (mut current, mut left) = (None, 0);
        batch.retain_map(|_| {
            if left == 0 {
                let series = all_series.next()?;
                left = series.points;
                current = match series.key(origin, store, &mut spelling) {
                    Ok(key) => Some(store.series(key)),
                    Err(error) => {
                        self.rejections.add("malformed", left as u64, error);
                        None
                    }
                };
            }
            left -= 1;
            current
        });
        self.rejections
    }
}

impl Series<'_> {
    #[inline]
    fn key(
        &self,
        origin: OriginId,
        store: &mut Store,
        spelling: &mut Vec<u8>,
    ) -> Result<SeriesKey> {
        let syntax = Spelling::RemoteWrite.into();
        let metric = store.metrics.spelled(syntax, self.name, || match read_label(self.name)? {
            (_, "") => Err(DecodeError::malformed("a series has no __name__")),
            (_, name) => Ok(Metric::prometheus(name, FamilyType::Unknown)),
        })?;
        spelling.clear();
        self.around.iter().for_each(|side| spelling.extend_from_slice(side));
        let attrs = store.attrs.spelled(syntax, spelling, || read_labels(spelling))?;
        Ok(SeriesKey { metric, origin, attrs })
    }
}

/// A label, and its place in the series.
type Placed<'a> = (&'a [u8], Range<usize>);

/// A series begins with its labels, and nearly all are under 128 bytes. Steps over those, and returns
/// where they end, and the name label and its place if it was among them.
#[inline]
fn short_labels(series: &[u8]) -> (usize, Option<Placed<'_>>) {
    let (mut at, mut name) = (0, None);
    while let Some(&[LABEL_TAG, length @ ..0x80]) = series.get(at..at + 2)
        && let end = at + 2 + usize::from(length)
        && let Some(label) = series.get(at + 2..end)
    {
        if name.is_none() && is_name(label) {
            name = Some((label, at..end));
        }
        at = end;
    }
    (at, name)
}

#[inline]
fn is_name(label: &[u8]) -> bool {
    match label.first() {
        Some(&tag) if tag == NAME_PREFIX[0] => label.starts_with(NAME_PREFIX),
        _ => read_label(label).is_ok_and(|(name, _)| name == NAME_LABEL),
    }
}

fn read_label(bytes: &[u8]) -> Result<(&str, &str)> {
    let (mut name, mut value) = ("", "");
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => name = field.text()?,
            2 => value = field.text()?,
            _ => {}
        }
    }
    Ok((name, value))
}

#[cold]
fn read_labels(bytes: &[u8]) -> Result<Labels> {
    let mut labels = Vec::new();
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        if number == 1 {
            match read_label(field.bytes()?)? {
                ("", _) => return Err(DecodeError::malformed("a label has no name")),
                (NAME_LABEL, _) => return Err(DecodeError::malformed("__name__ is repeated")),
                (name, value) => labels.push(Attribute::text(name, value)),
            }
            crate::outcome::check_label_count(labels.len())?;
        }
    }
    Labels::prometheus(labels).map_err(DecodeError::malformed)
}

fn describe(bytes: &[u8], store: &mut Store) -> Result<()> {
    use FamilyType::*;
    const TYPES: [FamilyType; 8] =
        [Unknown, Counter, Gauge, Histogram, GaugeHistogram, Summary, Info, StateSet];

    let (mut family, mut name, mut help, mut unit) = (Unknown, "", "", "");
    let mut fields = Fields(bytes);
    while let Some((number, field)) = fields.next()? {
        match number {
            1 => family = TYPES.get(field.varint()? as usize).copied().unwrap_or_default(),
            2 => name = field.text()?,
            4 => help = field.text()?,
            5 => unit = field.text()?,
            _ => {}
        }
    }
    if !store.is_full() {
        for suffix in family.suffixes() {
            let metric = Metric::prometheus(format!("{name}{suffix}"), family);
            store.describe(Metric { description: help.into(), unit: unit.into(), ..metric });
        }
    }
    Ok(())
}
