//! Checks the parsers that `preview` and `explain` run on their input before the codecs see it.

use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;
use gpupipe_preview::fuzzing::{
    JsonObject, PageStart, find_page_starts, parse_series, split_objects,
};

use crate::parser::{Parser, text_seeds};
use crate::text::PAGES;

pub(crate) const PARSERS: &[Parser] = &[
    Parser::new(pages, || {
        let saved = format!("$ curl -i host\nHTTP/1.1 200 OK\nAge: 0\n\n{}", PAGES[..2].concat());
        text_seeds(&[&saved, "# TYPE a gauge\na 1\n# TYPE b gauge\nb 1\n# TYPE a gauge\na 2\n"])
    }),
    Parser::new(recording, || {
        text_seeds(&[
            "{\"resourceMetrics\":[{\"a\":\"}\\\"\"}]}\ntorn\n{\"resourceMetrics\":[{\n{\"resource_metrics\":[]}",
            "[\n  {\n    \"a\": {}\n  },\n  {\"b\": 1}{}\n]\r\n",
        ])
    }),
    Parser::new(one_series, || {
        text_seeds(&["hw.power{k8s.pod=\"a\\\"b.c=\",d=\"e\"}", "a.b 2 17", "up"])
    }),
];

fn newlines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

/// Checks the splitting of a file into Prometheus pages. The pages must begin in order and at the
/// starts of lines, and only the lines that are reported as skipped may be blanked.
fn pages(bytes: &[u8]) -> bool {
    let mut body = bytes.to_vec();
    let mut skipped = Vec::new();
    let starts = find_page_starts(&mut body, &mut skipped);
    assert!(starts.is_sorted_by_key(|start| (start.offset, start.lines_before)));
    for &PageStart { offset, lines_before } in &starts {
        if offset < body.len() {
            assert!(offset == 0 || body[offset - 1] == b'\n');
            assert_eq!(newlines(&body[..offset]), lines_before);
        }
    }
    let is_newline = |byte: &u8| *byte == b'\n';
    for (number, (before, after)) in (1..).zip(bytes.split(is_newline).zip(body.split(is_newline)))
    {
        if skipped.iter().any(|line| line.number == number) {
            assert!(after.trim_ascii().is_empty());
        } else {
            assert_eq!(after, before);
        }
    }
    starts.len() > 1
}

/// Checks the splitting of a `file` exporter's output into JSON objects. Each line with an opening
/// brace must be in an object or be reported as skipped. Splitting one object again must leave it
/// whole, and a size limit may cause an error but must not change the objects.
fn recording(bytes: &[u8]) -> bool {
    const SMALL_LIMIT: u64 = 40;
    let mut skipped = Vec::new();
    let objects = split_objects(bytes, u64::MAX, &mut skipped).unwrap();
    if let Ok(limited) = split_objects(bytes, SMALL_LIMIT, &mut Vec::new()) {
        assert_eq!(limited, objects);
        assert!(limited.iter().all(|object| (object.text.len() as u64) < SMALL_LIMIT));
    }
    assert!(objects.iter().map(|object| object.text.len()).sum::<usize>() <= bytes.len());
    for (number, line) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
        let is_in_object = objects.iter().any(|object| {
            (object.first_line..=object.first_line + newlines(&object.text)).contains(&number)
        });
        assert!(!line.contains(&b'{') || skipped.contains(&number) || is_in_object);
    }
    for object in &objects {
        let mut skipped = Vec::new();
        let again = split_objects(&object.text, u64::MAX, &mut skipped).unwrap();
        assert_eq!(again, [JsonObject { first_line: 1, text: object.text.clone() }]);
        assert!(skipped.is_empty());
    }
    !objects.is_empty()
}

/// The argument of `explain` gives exactly one sample, with a metric name and the time asked for.
fn one_series(bytes: &[u8]) -> bool {
    let now = Timestamp(1);
    let mut store = Store::new(1 << 30);
    let Ok(batch) = parse_series(&String::from_utf8_lossy(bytes), now, &mut store) else {
        return false;
    };
    assert_eq!(batch.len(), 1);
    assert_eq!(batch.get(0).time, now);
    assert!(!store.view(batch.series()[0]).metric.name.is_empty());
    true
}
