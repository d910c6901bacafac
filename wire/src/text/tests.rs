//! Tests of reading and writing text pages.

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, FamilyType, Kind, Labels, Number, Timestamp};
use proptest::prelude::*;

use super::*;
use crate::Rejections;

const NOW: Timestamp = Timestamp(7_000_000);

struct Parsed {
    batch: Batch,
    store: Store,
    rejections: Rejections,
}

fn read(page: &[u8], format: Format, target: &[(&str, &str)]) -> Parsed {
    let mut batch = Batch::default();
    let mut store = Store::new(1 << 30);
    let target = TargetLabels::new(Labels::from_pairs(target.iter().copied()));
    let page = decode(page, format, NOW, &mut batch).unwrap();
    let rejections = page.intern(&target, &mut batch, &mut store);
    Parsed { batch, store, rejections }
}

/// Formats each sample as `name key=value … value @milliseconds`.
fn lines(Parsed { batch, store, .. }: &Parsed) -> Vec<String> {
    let line = |point: gpupipe_model::Point<'_>| {
        let series = store.view(point.series);
        let labels: String =
            series.labels().map(|label| format!(" {}={}", label.key, label.value)).collect();
        format!(
            "{}{labels} {} @{}",
            series.metric.name,
            point.number().unwrap(),
            point.time.millis()
        )
    };
    batch.iter().map(line).collect()
}

#[test]
fn reads_what_prometheus_reads() {
    for (line, expected) in [
        ("a 1", "a 1 @7"),
        ("  a:b{}\t-1.5e3   12  ", "a:b -1500 @12"),
        (r#"a { c = "2", b="" , } +Inf"#, "a c=2 inf @7"),
        (r##"a{b="}\"#\\\n\t"} nan"##, "a b=}\"#\\\n\\t NaN @7"),
        (r#"{"a.b","c.d"="é"} 1"#, "a.b c.d=é 1 @7"),
        (r#"{b="1",__name__="a"} 1"#, "a b=1 1 @7"),
        ("\u{feff}a 1\r\n\r\n# a comment\r\n", "a 1 @7"),
    ] {
        assert_eq!(lines(&read(line.as_bytes(), Format::Text, &[])), [expected], "{line}");
    }
}

#[test]
fn only_the_malformed_line_is_skipped() {
    let broken: [&[u8]; _] = [
        b"a",
        b"a x",
        b"a 0x10",
        b"a 1_0",
        b"a 1e999",
        b"a 1 2 3",
        b"a 1 2.5",
        b"a 1 -2",
        b"a-b 1",
        b"1a 1",
        b"a{b=\"1 1",
        b"a{b=1} 1",
        b"a{b=\"1\" c=\"2\"} 1",
        b"a{b=\"1\",b=\"2\"} 1",
        b"a{b=\"\xff\"} 1",
        b"a{__name__=\"b\"} 1",
        b"a{b=\"1\",__name__=\"b\"} 1",
        b"{b=\"1\"} 1",
        b"{\"a\",\"b\"} 1",
        b"<html>",
    ];
    for line in broken {
        let page = read(&[b"x 1\n", line, b"\ny 2\n"].concat(), Format::Text, &[]);
        let line = line.escape_ascii();
        assert_eq!(lines(&page), ["x 1 @7", "y 2 @7"], "{line}");
        assert_eq!(page.rejections.total(), 1, "{line}");
        assert!(page.rejections.example().starts_with("line 2: "), "{line}");
    }
}

#[test]
fn openmetrics_has_seconds_types_and_exemplars() {
    let page = "# TYPE e counter\n# UNIT e joules\n# HELP e Some\\ntext\n\
                e_total 5 1.25 # {trace_id=\"000102030405060708090a0b0c0d0e0f\",k=\"v\"} 2 1\n\
                # TYPE h histogram\nh_bucket{le=\"1\"} 1\nh_bucket{le=\"1e6\"} 1\nplain{le=\"1\"} 1\n# EOF\n";
    assert_eq!(Format::of("text/plain", page.as_bytes()), Format::OpenMetrics);
    let page = read(page.as_bytes(), Format::OpenMetrics, &[]);
    assert_eq!(
        lines(&page),
        ["e_total 5 @1250", "h_bucket le=1.0 1 @7", "h_bucket le=1e+06 1 @7", "plain le=1 1 @7"]
    );
    let point = page.batch.get(0);
    let metric = page.store.view(point.series).metric;
    assert_eq!(metric.kind, Kind::Prometheus(FamilyType::Counter));
    assert_eq!((&*metric.unit, &*metric.description), ("joules", "Some\ntext"));
    let [exemplar] = point.exemplars else { panic!("{point:?}") };
    assert_eq!((exemplar.value, exemplar.time.millis()), (Some(Number::Double(2.0)), 1000));
    assert_eq!(exemplar.trace_id, Some(std::array::from_fn(|n| n as u8)));
    assert_eq!(exemplar.attributes, Labels::from_pairs([("k", "v")]));
}

#[test]
fn the_last_value_of_a_cut_openmetrics_page_is_not_trusted() {
    assert_eq!(lines(&read(b"a 1\nb 12", Format::OpenMetrics, &[])), ["a 1 @7"]);
}

#[test]
fn page_labels_that_conflict_with_the_target_are_renamed() {
    let page = read(br#"a{job="page",exported_job="older"} 1"#, Format::Text, &[("job", "j")]);
    assert_eq!(lines(&page), ["a exported_exported_job=page exported_job=older job=j 1 @7"]);
}

proptest! {
    #[test]
    fn what_is_written_reads_back(text in "[\"\\\\\n{}#,= aé]{1,8}", value: f64) {
        let mut page = String::new();
        write::header(&mut page, "m", FamilyType::Gauge, &text);
        write::sample(&mut page, &["m"], &[&write::labels([("k", &*text)])], value);
        let Parsed { batch, store, .. } = read(page.as_bytes(), Format::Text, &[]);
        prop_assert_eq!(batch.get(0).number(), Some(value));
        prop_assert_eq!(store.view(batch.get(0).series).label("k"), text);
    }

    #[test]
    fn every_line_is_a_sample_or_is_counted(
        page in prop::collection::vec("(# TYPE |# HELP |a\\{|a )?([\"\\\\{}#,= é1.e-]|a|a=\"|histogram){0,10}", 0..8),
        format in prop::sample::select(&[Format::Text, Format::OpenMetrics]),
    ) {
        let text = page.join("\n");
        let Parsed { batch, rejections, .. } = read(text.as_bytes(), format, &[("a", "b")]);
        let samples = page.iter().filter(|line| line.trim().starts_with(|c| c != '#'));
        prop_assert_eq!(batch.len() + rejections.total() as usize, samples.count());
    }
}
