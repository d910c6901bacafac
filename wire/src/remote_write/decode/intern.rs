//! From raw names and labels to series. Nothing is parsed or allocated for a known one.

use gpupipe_model::store::{AttrsId, MetricId, SeriesKey, Store};
use gpupipe_model::{
    Attribute, Batch, FamilyType, Kind, LabelScratch, Labels, Metric, NAME_LABEL, Origin,
    PROMETHEUS_NATIVE_KEY, PROMETHEUS_TYPE_KEY, Temporality,
};

use super::{NO_NAME, Parts, Raw, Request, Result, Run, Shape, Symbols, Taken, one, read_label};
use crate::outcome::check_label_count;
use crate::proto::{Fields, Put, each_field};
use crate::remote_write::metadata::Metadata;
use crate::{DecodeError, Rejections, Spelling, translate};

/// Label sets that are looked up together.
const DRAFTS: usize = 64;

impl Request<'_> {
    /// Names each point's series, and removes those whose labels are not valid.
    pub fn intern(self, batch: &mut Batch, store: &mut Store) -> Rejections {
        self.intern_counting(batch, store).0
    }

    /// As [`intern`](Self::intern), and tells what was taken.
    pub fn intern_counting(self, batch: &mut Batch, store: &mut Store) -> (Rejections, Taken) {
        let Self { runs, parts, symbols, metadata, exemplars, mut rejections, .. } = self;
        // Broken metadata costs no sample: the family just stays untyped.
        each_field(metadata, 3, |family| {
            describe_family(family.bytes()?, store).ok();
            Ok(())
        })
        .ok();
        let origin = store.origins.intern(Origin::default());
        let (metrics, attrs) = (vec![None; parts.names.len()], vec![None; parts.rests.len()]);
        let mut namer = Namer { symbols, parts, metrics, attrs, spelling: Vec::new() };
        if namer.symbols.is_none() {
            namer.find_usual_labels(store);
        }
        // Where series share few label sets, they are seldom in the store's order either.
        if namer.symbols.is_none() && namer.attrs.len() > runs.len() / 4 {
            let key = |run| {
                let (metric, attrs) = namer.parts(run, store).ok()?;
                Some(SeriesKey { metric, origin, attrs })
            };
            let plain = runs.iter().filter(|run| run.shape == Shape::Sample);
            let keys: Vec<_> = plain.filter_map(key).collect();
            store.expect_keys(keys.into_iter());
        }
        let (mut runs, mut taken) = (runs.iter(), Taken::default());
        let (mut current, mut left) = (None, 0);
        batch.assign(|| {
            if left == 0 {
                let run = runs.next()?;
                left = run.points;
                current = match namer.parts(run, store) {
                    Ok((metric, attrs)) => {
                        taken.written.histograms += u64::from(run.shape != Shape::Sample);
                        Some(store.series(SeriesKey { metric, origin, attrs }))
                    }
                    Err(error) => {
                        rejections.add("malformed", left.into(), error);
                        None
                    }
                };
            }
            left -= 1;
            current
        });
        taken.written.samples = batch.len() as u64 - taken.written.histograms;
        (taken.written.exemplars, taken.dropped_exemplars) =
            exemplars.attach(&mut namer, batch, store);
        (rejections, taken)
    }
}

/// Looks up what a request spells.
pub(super) struct Namer<'a> {
    symbols: Option<Symbols<'a>>,
    parts: Parts<'a>,
    /// By the numbers of `parts`, once they have been found.
    metrics: Vec<Option<MetricId>>,
    attrs: Vec<Option<AttrsId>>,
    spelling: Vec<u8>,
}

impl<'a> Namer<'a> {
    /// Finds the label sets of 1.0 that are written as every sender does.
    fn find_usual_labels(&mut self, store: &mut Store) {
        let (mut drafts, mut numbers) = (LabelScratch::default(), Vec::new());
        for first in (0..self.attrs.len()).step_by(DRAFTS) {
            let sides = |number| self.parts.rests.get(number as u32).sides;
            let group = first..self.attrs.len().min(first + DRAFTS);
            drafts.clear();
            numbers.extend(group.filter(|&own| drafts.add(|set| one::draft(sides(own), set))));
            for (number, found) in numbers.drain(..).zip(store.attrs.drafted(&drafts)) {
                self.attrs[number] = found;
            }
        }
    }

    #[inline]
    fn parts(&mut self, run: &Run, store: &mut Store) -> Result<(MetricId, AttrsId)> {
        let known = self.metrics[run.series.name as usize].filter(|_| run.shape == Shape::Sample);
        match known.zip(self.attrs[run.series.rest as usize]) {
            Some(both) => Ok(both),
            None => self.look_up(run, known, store),
        }
    }

    fn look_up(
        &mut self,
        &Run { series, shape, .. }: &Run,
        metric: Option<MetricId>,
        store: &mut Store,
    ) -> Result<(MetricId, AttrsId)> {
        let raw = self.parts.raw(series);
        let metric = match (metric, shape) {
            (Some(known), _) => known,
            (None, Shape::Sample) => self.sample_metric(&raw, store)?,
            (None, shape) => self.native_metric(&raw, shape, store)?,
        };
        // In 2.0, any series may bring news of its metric.
        if shape == Shape::Sample && self.symbols.is_none() {
            self.metrics[series.name as usize] = Some(metric);
        }
        let attrs = self.attrs[series.rest as usize].map_or_else(|| self.attrs(&raw, store), Ok)?;
        self.attrs[series.rest as usize] = Some(attrs);
        Ok((metric, attrs))
    }

    pub(super) fn name(&self, series: &Raw<'a>) -> Result<&'a str> {
        let name = match self.symbols {
            Some(_) => text(series.name)?,
            None => read_label(series.name)?.1,
        };
        if name.is_empty() { Err(DecodeError::malformed(NO_NAME)) } else { Ok(name) }
    }

    #[inline]
    pub(super) fn attrs(&mut self, series: &Raw<'a>, store: &mut Store) -> Result<AttrsId> {
        let spelling = &mut self.spelling;
        spelling.clear();
        let Some(symbols) = &self.symbols else {
            series.rest.iter().for_each(|side| spelling.extend_from_slice(side));
            let syntax = Spelling::RemoteWrite.into();
            return store.attrs.spelled(syntax, spelling, || labels_of_fields(spelling));
        };
        let mut is_named = false;
        symbols.each_label(series.rest[0], |key, value| {
            if key != NAME_LABEL.as_bytes() || std::mem::replace(&mut is_named, true) {
                spelling.put_bytes(1, key);
                spelling.put_bytes(2, value);
            }
            Ok(())
        })?;
        let syntax = Spelling::RemoteWriteTwo.into();
        store.attrs.spelled(syntax, spelling, || labels_of_strings(spelling))
    }

    #[inline]
    fn sample_metric(&self, series: &Raw<'a>, store: &mut Store) -> Result<MetricId> {
        let untyped = || Ok(Metric::prometheus(self.name(series)?, FamilyType::Unknown));
        let Some(symbols) = &self.symbols else {
            return store.metrics.spelled(Spelling::RemoteWrite.into(), series.name, untyped);
        };
        let id = store.metrics.spelled(Spelling::RemoteWriteTwo.into(), series.name, untyped)?;
        let (metadata, known) = (symbols.metadata(series.rest[1]), &store.metrics[id]);
        let is_news = metadata.family != FamilyType::Unknown
            && known.kind != Kind::Prometheus(metadata.family)
            || known.description.is_empty() && !metadata.help.is_empty();
        if is_news && metadata.fits(&known.name) {
            describe(known.name.clone(), metadata, store);
        }
        Ok(id)
    }

    fn native_metric(
        &mut self,
        series: &Raw<'a>,
        shape: Shape,
        store: &mut Store,
    ) -> Result<MetricId> {
        let name = self.name(series)?;
        let Metadata { help, unit, .. } = match &self.symbols {
            Some(symbols) => symbols.metadata(series.rest[1]),
            // The metadata of 1.0 comes apart, and is kept with the family's classic lines.
            None => {
                let line = || Ok(Metric::prometheus(format!("{name}_count"), FamilyType::Unknown));
                let id: Result<_> =
                    store.metrics.spelled(Spelling::CountOf.into(), name.as_bytes(), line);
                let Metric { description, unit, .. } = &store.metrics[id?];
                Metadata::new(FamilyType::Histogram, description, unit)
            }
        };
        let spelling = &mut self.spelling;
        spelling.clear();
        spelling.put_varint(1, u64::from(shape != Shape::Exponential));
        [name.as_bytes(), help, unit].iter().for_each(|piece| spelling.put_bytes(2, piece));
        let syntax = Spelling::NativeHistogram.into();
        if shape == Shape::Marker {
            if let Ok(custom) = store.metrics.spelled(syntax, spelling, || Err(())) {
                return Ok(custom);
            }
            spelling[1] = 0;
        }
        store.metrics.spelled(syntax, spelling, || native_metric(spelling))
    }
}

#[cold]
fn native_metric(spelling: &[u8]) -> Result<Metric> {
    let mut pieces = Vec::new();
    each_field(spelling, 2, |piece| {
        pieces.push(piece.text().unwrap_or_default());
        Ok(())
    })?;
    let [name, help, unit] = pieces.try_into().unwrap_or_default();
    let kind = if spelling[1] == 0 { Kind::ExponentialHistogram } else { Kind::Histogram };
    let family = FamilyType::Histogram.word();
    Ok(Metric {
        name: name.into(),
        kind: kind(Temporality::CUMULATIVE),
        description: help.into(),
        unit: translate::ucum(unit),
        metadata: Labels::from_pairs([
            (PROMETHEUS_TYPE_KEY, family),
            (PROMETHEUS_NATIVE_KEY, "true"),
        ]),
    })
}

pub(super) fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| DecodeError::malformed("a string is not UTF-8"))
}

fn add_label<'a>(labels: &mut Vec<Attribute<'a>>, label: (&'a str, &'a str)) -> Result<()> {
    match label {
        ("", _) => return Err(DecodeError::malformed("a label has no name")),
        (NAME_LABEL, _) => return Err(DecodeError::malformed("__name__ is repeated")),
        (name, value) => labels.push(Attribute::text(name, value)),
    }
    check_label_count(labels.len())
}

#[cold]
fn labels_of_fields(spelling: &[u8]) -> Result<Labels> {
    let mut labels = Vec::new();
    each_field(spelling, 1, |label| add_label(&mut labels, read_label(label.bytes()?)?))?;
    Labels::prometheus(labels).map_err(DecodeError::malformed)
}

#[cold]
fn labels_of_strings(spelling: &[u8]) -> Result<Labels> {
    let (mut labels, mut strings) = (Vec::new(), Fields(spelling));
    while let (Some((_, name)), Some((_, value))) = (strings.next()?, strings.next()?) {
        add_label(&mut labels, (name.text()?, value.text()?))?;
    }
    Labels::prometheus(labels).map_err(DecodeError::malformed)
}

fn describe_family(bytes: &[u8], store: &mut Store) -> Result<()> {
    let (name, metadata) = Metadata::read(bytes)?;
    let name = text(name)?;
    for suffix in metadata.family.suffixes().iter().filter(|_| !name.is_empty()) {
        describe(format!("{name}{suffix}"), metadata, store);
    }
    Ok(())
}

#[cold]
fn describe(name: String, metadata: Metadata<'_>, store: &mut Store) {
    if !store.is_full() {
        let [description, unit] =
            [metadata.help, metadata.unit].map(|own| text(own).unwrap_or_default().to_owned());
        store.describe(Metric { description, unit, ..Metric::prometheus(name, metadata.family) });
    }
}
