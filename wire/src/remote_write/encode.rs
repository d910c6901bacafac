use gpupipe_pipeline::model::{Batch, NAME_LABEL, Timestamp};
use gpupipe_pipeline::store::{AttrsId, MetricId, OriginId, Store};

use crate::cache::Cache;
use crate::proto::{Put, varint_size};
use crate::translate::{self, LabelStyle, Options, Part, TARGET_INFO, Unsupported};
use crate::{CHUNK_BYTES, Chunk, Encoder, Rejections};

/// A metric's name, and the same as a label field.
struct Name {
    text: String,
    field: Vec<u8>,
    style: LabelStyle,
}

/// A sorted label set as fields, and the places where the labels that vary belong.
struct Fragment {
    fields: Box<[u8]>,
    name_at: u32,
    /// For `le` or `quantile`.
    bound_at: u32,
}

/// A resource's `target_info` series, and the time at which it last went out.
struct Target {
    labels: Option<Fragment>,
    written: Timestamp,
}

/// Writes remote write 1.0, translating OTLP on the way.
pub struct RemoteWriteEncoder {
    options: Options,
    names: Cache<MetricId, Result<Name, Unsupported>>,
    labels: Cache<(OriginId, AttrsId, LabelStyle), Fragment>,
    targets: Cache<translate::TargetKey, Target>,
    /// The name and bound labels of one part of a histogram or summary.
    scratch: (Vec<u8>, Vec<u8>, String),
    /// The size of the last chunk, as a guess at the next.
    capacity: usize,
}

fn put_label(out: &mut Vec<u8>, name: &str, value: &[&str]) {
    out.put_nested(1, |out| {
        out.put_text(1, name);
        out.put_header(2, value.iter().map(|piece| piece.len()).sum());
        value.iter().for_each(|piece| out.extend_from_slice(piece.as_bytes()));
    });
}

impl Fragment {
    fn new(labels: &[(String, String)], style: LabelStyle) -> Self {
        let (mut fields, mut name_at, mut bound_at) = (Vec::new(), 0, 0);
        for (name, value) in labels {
            put_label(&mut fields, name, &[value]);
            if name.as_str() < NAME_LABEL {
                name_at = fields.len() as u32;
            }
            if name.as_str() < style.bound_label().unwrap_or(NAME_LABEL) {
                bound_at = fields.len() as u32;
            }
        }
        Self { fields: fields.into(), name_at, bound_at }
    }

    #[inline]
    fn put_series(
        &self,
        out: &mut Vec<u8>,
        name: &[u8],
        bound: &[u8],
        time: Timestamp,
        value: f64,
    ) {
        let sample_size = 10 + varint_size(time.millis());
        out.put_header(1, self.fields.len() + name.len() + bound.len() + 2 + sample_size);
        let (before, after) = self.fields.split_at(self.name_at as usize);
        out.extend_from_slice(before);
        out.extend_from_slice(name);
        if bound.is_empty() {
            out.extend_from_slice(after);
        } else {
            let (between, after) = after.split_at((self.bound_at - self.name_at) as usize);
            [between, bound, after].iter().for_each(|piece| out.extend_from_slice(piece));
        }
        out.put_header(2, sample_size);
        out.put_double(1, value);
        out.put_varint(2, time.millis());
    }
}

impl RemoteWriteEncoder {
    /// An encoder with nothing cached.
    pub fn new(options: Options) -> Self {
        let (names, labels, targets, scratch) = Default::default();
        Self { options, names, labels, targets, scratch, capacity: 0 }
    }

    /// Writes `origin`'s `target_info`, unless it has gone out for this time or a later one.
    fn put_target(&mut self, out: &mut Vec<u8>, origin: OriginId, time: Timestamp, store: &Store) {
        let origin = &store.origins[origin];
        let target = self.targets.get(translate::TargetKey::of(origin), store, || {
            let labels = translate::target_info(origin);
            let labels = labels.map(|labels| Fragment::new(&labels, LabelStyle::Number));
            let size = labels.as_ref().map_or(0, |labels| labels.fields.len());
            (Target { labels, written: Timestamp(0) }, size)
        });
        if let Some(labels) = &target.labels
            && time.millis() > target.written.millis()
        {
            target.written = time;
            let (name, ..) = &mut self.scratch;
            name.clear();
            put_label(name, NAME_LABEL, &[TARGET_INFO]);
            labels.put_series(out, name, &[], time, 1.0);
        }
    }
}

impl Encoder for RemoteWriteEncoder {
    fn encode(&mut self, batch: &Batch, store: &Store, emit: &mut dyn FnMut(Chunk)) -> Rejections {
        let mut rejections = Rejections::default();
        let mut chunk = Chunk { bytes: Vec::with_capacity(self.capacity), points: 0 };
        let mut described = None;
        let options = self.options;
        for point in batch.iter() {
            if chunk.bytes.len() >= CHUNK_BYTES {
                let next = Chunk { bytes: Vec::with_capacity(chunk.bytes.len()), points: 0 };
                emit(std::mem::replace(&mut chunk, next));
            }
            let key = store.key(point.series);
            let name = self.names.get(key.metric, store, || {
                let name = translate::family(&store.metrics[key.metric], options).map(|family| {
                    let mut field = Vec::new();
                    put_label(&mut field, NAME_LABEL, &[&family.name]);
                    Name { text: family.name, field, style: family.style }
                });
                let size = name.as_ref().map_or(0, |name| 2 * name.field.len());
                (name, size)
            });
            let name = match translate::check(&point).and(name.as_ref().map_err(|why| *why)) {
                Ok(name) => name,
                Err(why) => {
                    why.count(&store.metrics[key.metric], &mut rejections);
                    continue;
                }
            };
            let labels = self.labels.get((key.origin, key.attrs, name.style), store, || {
                let labels = translate::labels(&store.view(point.series), name.style, options);
                let fragment = Fragment::new(&labels, name.style);
                let size = fragment.fields.len();
                (fragment, size)
            });
            let out = &mut chunk.bytes;
            translate::samples(&point, name.style, |part, value| {
                if part == Part::Whole {
                    return labels.put_series(out, &name.field, &[], point.time, value);
                }
                let (name_field, bound_field, text) = &mut self.scratch;
                name_field.clear();
                put_label(name_field, NAME_LABEL, &[&name.text, part.suffix()]);
                bound_field.clear();
                if let Some(label) = part.bound(text) {
                    put_label(bound_field, label, &[text]);
                }
                labels.put_series(out, name_field, bound_field, point.time, value);
            });
            chunk.points += 1;
            if options.target_info() && described != Some((key.origin, point.time)) {
                described = Some((key.origin, point.time));
                self.put_target(out, key.origin, point.time, store);
            }
        }
        self.capacity = chunk.bytes.len();
        if chunk.points > 0 {
            emit(chunk);
        }
        rejections
    }

    fn sweep(&mut self) {
        self.names.sweep();
        self.labels.sweep();
        self.targets.sweep();
    }
}
