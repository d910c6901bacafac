//! What `preview` and `explain` read, before the codecs get it.

#[path = "../../../../preview/src/input/objects.rs"]
mod objects;
#[path = "../../../../preview/src/explain/series.rs"]
mod series;
#[path = "../../../../preview/src/input/survey.rs"]
mod survey;

use gpupipe_model::Timestamp;
use gpupipe_model::store::Store;

use super::text::PAGES;
use super::{Parser, texts};

pub(super) const PARSERS: &[Parser] = &[
    Parser(pages, || {
        let saved = format!("$ curl -i host\nHTTP/1.1 200 OK\nAge: 0\n\n{}", PAGES[..2].concat());
        texts(&[&saved, "# TYPE a gauge\na 1\n# TYPE b gauge\nb 1\n# TYPE a gauge\na 2\n"])
    }),
    Parser(recording, || {
        texts(&[
            "{\"resourceMetrics\":[{\"a\":\"}\\\"\"}]}\ntorn\n{\"resourceMetrics\":[{\n{\"resource_metrics\":[]}",
            "[\n  {\n    \"a\": {}\n  },\n  {\"b\": 1}{}\n]\r\n",
        ])
    }),
    Parser(one_series, || texts(&["hw.power{k8s.pod=\"a\\\"b.c=\",d=\"e\"}", "a.b 2 17", "up"])),
];

fn newlines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

/// Pages begin at lines, in order, and only the lines that are reported get blanked.
fn pages(bytes: &[u8]) -> bool {
    let (mut body, mut skipped) = (bytes.to_vec(), Vec::new());
    let starts = survey::survey(&mut body, &mut skipped);
    assert!(starts.is_sorted());
    for &(offset, before) in starts.iter().filter(|(offset, _)| *offset < body.len()) {
        assert!(offset == 0 || body[offset - 1] == b'\n');
        assert_eq!(newlines(&body[..offset]), before);
    }
    let is_end = |byte: &u8| *byte == b'\n';
    for (number, (given, left)) in (1..).zip(bytes.split(is_end).zip(body.split(is_end))) {
        let is_skipped = skipped.iter().any(|(line, _)| *line == number);
        assert!(if is_skipped { left.trim_ascii().is_empty() } else { left == given });
    }
    starts.len() > 1
}

/// No line with an opening brace vanishes unreported, and an object that is cut out stays whole.
fn recording(bytes: &[u8]) -> bool {
    let cut = |text: &[u8], max_bytes| {
        let mut objects = objects::Objects::new(text, max_bytes);
        let (mut found, mut skipped) = (Vec::new(), Vec::new());
        while let Some(object) = objects.next(|line| skipped.push(line)).ok()? {
            assert!((object.1.len() as u64) < max_bytes);
            found.push(object);
        }
        Some((found, skipped))
    };
    let (found, skipped) = cut(bytes, u64::MAX).unwrap();
    assert!(cut(bytes, 40).is_none_or(|(limited, _)| limited == found));
    assert!(found.iter().map(|(_, json)| json.len()).sum::<usize>() <= bytes.len());
    for (number, line) in (1..).zip(bytes.split(|&byte| byte == b'\n')) {
        let has =
            |(first, json): &(usize, Vec<u8>)| (*first..=first + newlines(json)).contains(&number);
        assert!(!line.contains(&b'{') || skipped.contains(&number) || found.iter().any(has));
    }
    for (_, json) in &found {
        assert_eq!(cut(json, u64::MAX), Some((vec![(1, json.clone())], Vec::new())));
    }
    !found.is_empty()
}

fn one_series(bytes: &[u8]) -> bool {
    let (now, mut store) = (Timestamp(1), Store::new(1 << 30));
    let Ok(batch) = series::read(&String::from_utf8_lossy(bytes), now, &mut store) else {
        return false;
    };
    assert_eq!((batch.len(), batch.get(0).time), (1, now));
    assert!(!store.view(batch.series()[0]).metric.name.is_empty());
    true
}
