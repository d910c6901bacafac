//! Checks the parser of Prometheus text and OpenMetrics.

use gpupipe_model::{Labels, Timestamp};
use gpupipe_wire::text::{self, Format, TargetLabels, write};

use crate::parser::{Parser, text_seeds};
use crate::points::Points;

const NOW: Timestamp = Timestamp(1_700_000_000_000_000_000);

pub(crate) const PAGES: &[&str] = &[
    "# HELP DCGM_FI_DEV_GPU_TEMP Temperature \\n (in C).\n# TYPE DCGM_FI_DEV_GPU_TEMP gauge\n\
     DCGM_FI_DEV_GPU_TEMP{gpu=\"0\",job=\"a\\\\b\\\"\",exported_job=\"c\",} 41 1700000000000\r\n",
    "# TYPE h histogram\n# UNIT h seconds\nh_bucket{le=\"1e-5\"} 0\nh_bucket{le=\"+Inf\"} 2 1700000000.5 \
     # {trace_id=\"0123456789abcdef0123456789abcdef\",a=\"b\"} 0.5 1700000000\nh_sum -0\n# EOF\n",
    "\u{feff}# TYPE s summary\ns{quantile=\"1\",instance=\"\"} NaN\n{\"a.b\",\"c.d\"=\"é\"} -Inf\nx:y 1e3",
];

pub(crate) const PARSERS: &[Parser] = &[Parser::new(page, || text_seeds(PAGES))];

fn parse_saved(body: &[u8], format: Format) -> (Points, text::Lines) {
    let mut read = Points::new();
    let lines = text::read_saved(body, format, NOW, &mut read.batch, &mut read.store);
    (read, lines)
}

fn parse_scraped(body: &[u8], format: Format, target: &TargetLabels) -> Points {
    let mut read = Points::new();
    let page = text::decode(body, format, NOW, &mut read.batch).unwrap();
    page.intern(target, &mut read.batch, &mut read.store);
    read
}

fn quoted(name: &str) -> String {
    write::labels([("", name)]).split_off(1)
}

fn write_page(points: &Points) -> String {
    let mut out = String::new();
    for point in points.batch.iter() {
        let series = points.store.view(point.series);
        let label = |(key, value)| write::labels([(&*quoted(key), value)]);
        let labels = series.attrs.pairs().map(label).collect::<Vec<_>>().join(",");
        let name = quoted(&series.metric.name);
        write::sample(&mut out, &[], &[&name, &labels], point.number().unwrap());
        write::timestamp(&mut out, point.time);
    }
    out
}

/// Each sample line of a page is either kept or skipped with a reason, the kept samples survive being
/// written and parsed again, and adding a target's labels loses none of the page's labels.
fn page(body: &[u8]) -> bool {
    let format = match Format::of("", body) {
        Format::Text if body.len().is_multiple_of(2) => Format::Either,
        format => format,
    };
    let (read, lines) = parse_saved(body, format);
    let skipped = lines.skipped.iter().map(|(line, _)| line);
    let mut explained: Vec<_> = lines.kept.iter().chain(skipped).copied().collect();
    explained.sort();
    let all = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).split(|&byte| byte == b'\n');
    let is_sample = |line: &[u8]| line.trim_ascii().first().is_some_and(|&first| first != b'#');
    let samples = (1..).zip(all).filter(|(_, line)| is_sample(line)).map(|(number, _)| number);
    assert_eq!(explained, samples.collect::<Vec<usize>>());

    let page = write_page(&read);
    assert_eq!(write_page(&parse_saved(page.as_bytes(), Format::Text).0), page);

    let labels = Labels::from_pairs([("job", "j"), ("instance", "i")]);
    let renaming = parse_scraped(body, format, &TargetLabels::new(labels.clone()));
    let honoring = parse_scraped(body, format, &TargetLabels::honoring_page(labels));
    assert_eq!([renaming.batch.len(), honoring.batch.len()], [read.batch.len(); 2]);
    for row in 0..read.batch.len() {
        let [original, renamed, honored] = [&read, &renaming, &honoring]
            .map(|points| points.store.view(points.batch.series()[row]).attrs);
        assert_eq!((renamed.len(), renamed.get("job")), (original.len() + 2, Some("j")));
        assert!(original.pairs().all(|(key, value)| honored.get(key) == Some(value)));
    }
    !read.batch.is_empty()
}
