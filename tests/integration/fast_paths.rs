//! Tests that each fast path of the codecs gives the same result as the plain path.

use gpupipe_model::store::{SeriesId, Store};
use gpupipe_model::{Batch, Point, Timestamp};
use gpupipe_wire::compress::Compression::Snappy;
use gpupipe_wire::remote_write::{self, Extras, Recompressor, RemoteWriteEncoder};
use gpupipe_wire::text::{self, Format, TargetLabels};
use gpupipe_wire::translate::{Options, ResourceAttributes};
use gpupipe_wire::{Encoder, otlp};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use prost::Message;

use crate::otlp::generate;

/// Two remote write encoders with the same options, whose outputs are compared.
struct EncoderPair {
    /// The encoder under test, which writes snappy-compressed output directly.
    direct: RemoteWriteEncoder,
    /// The reference encoder, which writes uncompressed protobuf.
    plain: RemoteWriteEncoder,
    recompressor: Recompressor,
}

impl EncoderPair {
    fn new(target_info: bool) -> Self {
        let resource_attributes =
            if target_info { ResourceAttributes::TargetInfo } else { ResourceAttributes::Labels };
        let options = Options { suffixes: true, scope_labels: true, resource_attributes };
        let extras =
            Extras { for_v2: false, metadata: true, exemplars: true, native_histograms: true };
        Self {
            direct: RemoteWriteEncoder::with_extras(options, extras),
            plain: RemoteWriteEncoder::with_extras(options, extras),
            recompressor: Recompressor::default(),
        }
    }

    /// Asserts that both encoders give the same bytes for `batch`, once decompressed. Returns the
    /// direct encoder's size, divided by the size of the plain output compressed by `snap`.
    fn agree(&mut self, batch: &Batch, store: &Store) -> f64 {
        let mut direct_size = 0;
        let mut plain_size = 0;
        let mut unpacked = Vec::new();
        let mut expected = Vec::new();
        let refused = self.direct.encode_snappy(batch, store, &mut |part, points| {
            let mut body = Vec::new();
            Snappy.join([&part].into_iter(), &mut body);
            direct_size += self.recompressor.of(part, points).size();
            unpacked.push((snap::raw::Decoder::new().decompress_vec(&body).unwrap(), points));
        });
        let rejections = self.plain.encode(batch, store, &mut |chunk| {
            plain_size += snap::raw::Encoder::new().compress_vec(&chunk.bytes).unwrap().len();
            expected.push((chunk.bytes, chunk.points));
        });
        assert!(unpacked == expected);
        assert_eq!(refused.unwrap().total(), rejections.total());
        direct_size as f64 / plain_size as f64
    }
}

fn scraped(page: &str, store: &mut Store) -> Batch {
    let mut batch = Batch::default();
    let now = Timestamp::from_millis(1_800_000_000_000).unwrap();
    let page = text::decode(page.as_bytes(), Format::Text, now, &mut batch).unwrap();
    assert_eq!(page.intern(&TargetLabels::default(), &mut batch, store).total(), 0);
    batch
}

/// Encodes a length-delimited protobuf field.
fn field(number: u32, content: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::bytes::encode(number, &content.to_vec(), &mut out);
    out
}

/// Encodes a remote write label, with its value before its key if `is_reversed`.
fn label(key: &[u8], value: &[u8], is_reversed: bool) -> Vec<u8> {
    let mut parts = [field(1, key), field(2, value)];
    if is_reversed {
        parts.reverse();
    }
    field(1, &parts.concat())
}

/// Decodes each request. Returns the points, and the number of points that were refused.
fn decode_all<'a>(
    requests: impl IntoIterator<Item = &'a Vec<u8>>,
    store: &mut Store,
    is_otlp: bool,
) -> (Vec<(SeriesId, String)>, u64) {
    let mut points = Vec::new();
    let mut refused = 0;
    for request in requests {
        let mut batch = Batch::default();
        let rejections = if is_otlp {
            otlp::decode(request, &mut batch).unwrap().intern(&mut batch, store)
        } else {
            remote_write::decode(request, &mut batch).unwrap().intern(&mut batch, store)
        };
        refused += rejections.total();
        points.extend(batch.iter().map(|point: Point<'_>| (point.series, format!("{point:?}"))));
    }
    (points, refused)
}

/// Generates a sequence in which three messages repeat. Each message is `usual` with up to two
/// changes, and a change inserts one of `fields`, replaces a field with it, or removes a field.
fn repetitive<T: Clone + std::fmt::Debug + 'static>(
    usual: Vec<T>,
    fields: Vec<T>,
) -> impl Strategy<Value = Vec<Vec<T>>> {
    let change = (0..=usual.len(), 0..3usize, select(fields));
    let message = vec(change, 0..3).prop_map(move |changes| {
        let mut message = usual.clone();
        for (at, how, field) in changes {
            let at = at.min(message.len());
            let inserts = how < 2;
            let removes = how > 0;
            if removes && at < message.len() {
                message.remove(at);
            }
            if inserts {
                message.insert(at, field);
            }
        }
        message
    });
    (vec(message, 3), vec(0..3usize, 0..30))
        .prop_map(|(few, order)| order.into_iter().map(|at| few[at].clone()).collect())
}

/// One field of a remote write series: a label's key and value, or `None` and an encoded field.
type Piece = (Option<&'static [u8]>, &'static [u8]);

fn series() -> impl Strategy<Value = Vec<Vec<Piece>>> {
    let sample: Piece = (None, b"\x12\x0b\x09\0\0\0\0\0\0\xf0\x3f\x10\x09");
    let usual: Vec<Piece> =
        vec![(Some(b"A"), b"x"), (Some(b"__name__"), b"m"), (Some(b"b"), b"y"), sample];
    let odd: [Piece; 12] = [
        (Some(b"__name__"), b"n"),
        (Some(b"__name__"), b""),
        (Some(b"__name__x"), b"m"),
        (Some(b"b"), b"z"),
        (Some(b"b"), b""),
        (Some(b"c"), &[b'v'; 200]),
        (Some(b"c"), b"\xff"),
        (Some(b"\xc3"), b"\xa9"),
        (Some(b""), b"y"),
        (None, b"\x12\x00"),
        (None, b"\x12\x02\x10\x0a"),
        (None, b"\x48\x01"),
    ];
    repetitive(usual.clone(), [&usual[..], &odd].concat())
}

fn points() -> impl Strategy<Value = Vec<Vec<Vec<u8>>>> {
    let pair =
        |key: &[u8], value: &[u8]| field(7, &[field(1, key), field(2, &field(1, value))].concat());
    let fixed = |tag: u8, low: u8| vec![tag, low, 0, 0, 0, 0, 0, 0, 1];
    let usual = vec![fixed(0x19, 1), fixed(0x21, 1), pair(b"a", b"x"), pair(b"b", b"y")];
    let odd =
        [fixed(0x19, 2), fixed(0x31, 2), pair(b"b", b"z"), pair(b"c", b"\xff"), vec![0x40, 1]];
    repetitive(usual.clone(), [&usual[..], &odd].concat())
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn otlp_written_straight_to_snappy_is_the_same(exports in vec(generate::export(), 1..3), target_info: bool) {
        let mut store = Store::new(1 << 20);
        let mut encoders = EncoderPair::new(target_info);
        for export in &exports {
            let mut batch = Batch::default();
            let request = export.encode_to_vec().repeat(2);
            otlp::decode(&request, &mut batch).unwrap().intern(&mut batch, &mut store);
            encoders.agree(&batch, &store);
        }
    }

    /// Tests that encoding straight to snappy gives the same request as the plain encoder. Some
    /// labels are long enough to fill a chunk, and to put earlier labels further back than snappy
    /// can refer to.
    #[test]
    fn samples_written_straight_to_snappy_are_the_same(
        lines in vec((0..3, 0..4usize, select(&[0, 1, 9, 70, 300, 16_000][..]), select(&[0.0, 1.0, 3.0, 0.1][..]), 1..3u32), 0..200),
    ) {
        let line = |(name, set, length, value, time): (i32, usize, usize, f64, u32)| {
            let (keys, long) = (["A", "a", "aa", "a_long_name"], "v".repeat(length));
            format!("m{name}{{{}=\"{long}{set}\",z=\"{long}\"}} {value} {}\n", keys[set], 1000u64.pow(time))
        };
        let mut store = Store::new(1 << 30);
        let mut encoders = EncoderPair::new(false);
        let batch = scraped(&lines.into_iter().map(line).collect::<String>(), &mut store);
        encoders.agree(&batch, &store);
        encoders.agree(&batch, &store);
    }

    /// Tests that the remote write decoder gives the same series when it guesses their labels from
    /// earlier series in the request, as when it parses them. To force a full parse, the reference
    /// sends each series alone and puts each label's value before its name.
    #[test]
    fn series_that_are_guessed_are_those_that_are_parsed(all in series()) {
        let write = |is_reversed| Vec::from_iter(all.iter().map(|pieces| {
            let piece = |&(key, bytes): &Piece| key.map_or(bytes.into(), |key| {
                label(key, bytes, is_reversed && key != b"__name__")
            });
            field(1, &Vec::from_iter(pieces.iter().flat_map(piece)))
        }));
        let mut store = Store::new(1 << 20);
        prop_assert_eq!(decode_all([&write(false).concat()], &mut store, false), decode_all(&write(true), &mut store, false));
    }

    #[test]
    fn points_that_are_guessed_are_those_that_are_parsed(all in points()) {
        let request = |fields: &Vec<Vec<u8>>| {
            let metric = [field(1, b"m"), field(5, &field(1, &fields.concat()))].concat();
            field(1, &field(2, &field(2, &metric)))
        };
        let apart = Vec::from_iter(all.iter().map(request));
        let mut store = Store::new(1 << 20);
        prop_assert_eq!(decode_all([&apart.concat()], &mut store, true), decode_all(&apart, &mut store, true));
    }
}

#[test]
fn writing_snappy_directly_costs_little_in_size() {
    let line = |metric: usize, card: usize, pod: usize| {
        let (uuid, node) = (card.wrapping_mul(0x9e37_79b9_7f4a_7c15), card / 8);
        format!(
            "DCGM_FI_DEV_METRIC_{metric}{{UUID=\"GPU-{uuid:x}\",Hostname=\"node-{node}\",gpu=\"{}\",\
             modelName=\"NVIDIA H100 80GB HBM3\",namespace=\"team-{}\",pod=\"train-{pod}\"}} {}\n",
            card % 8,
            node % 5,
            uuid % (metric * metric + 1)
        )
    };
    let orders: [&dyn Fn(usize) -> String; 6] = [
        &|n| line(n % 40, n / 40, n / 40),
        &|n| line(n / 8 % 40, n / 320 * 8 + n % 8, 0),
        &|n| line(n * 7919 % 40, n * 7919 % 4001, 0),
        &|n| line(n % 40, n / 40, n),
        &|n| {
            format!("seconds_bucket{{handler=\"/api/{}\",le=\"{}\"}} {}\n", n / 12, n % 12, n / 99)
        },
        &|n| format!("up{{instance=\"{n}.workers.eu-west.internal.example.org:9100\"}} 1\n"),
    ];
    // Encode all the batches with one pair of encoders, as one exporter would. `Recompressor` must
    // then still notice each batch that compressed badly, even after others that compressed well.
    let mut store = Store::new(1 << 30);
    let mut encoders = EncoderPair::new(false);
    let batches =
        orders.map(|order| scraped(&(0..4000).map(order).collect::<String>(), &mut store));
    let ratios: Vec<_> =
        batches.iter().chain(&batches).map(|batch| encoders.agree(batch, &store)).collect();
    assert!(ratios.iter().all(|&ratio| ratio <= 1.5), "{ratios:?}");
}
