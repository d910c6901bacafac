//! The small languages inside a config, and the counters file.

#[path = "../../../../src/config/variables/syntax.rs"]
mod variables;

use gpupipe_gpu::dcgm::{Counters, Role};
use gpupipe_model::matching::{Pattern, Selector};
use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Labels, Metric, Origin};
use gpupipe_pipeline::config::Listen;

use super::{Parser, texts, two_texts};

pub(super) const PARSERS: &[Parser] = &[
    Parser(selector, || {
        texts(&[
            "gpu.power{a=\"b\\n\", c!='d',}\nb",
            "{\"x y\", a=~`b|c`, \"k.8\"!~\"\\\\d\"}\n'\\",
        ])
    }),
    Parser(pattern, || {
        texts(&[
            "(?P<first>a+?)(?i:b{1,3})|[^\\W\\d[:punct:]x-z]\\b\naab",
            "\\Q$1.\\E\\101\\x42\\x{e9}\\p{Greek}?(.*)\\z\n$1.ABé${first}$$",
        ])
    }),
    Parser(references, || texts(&["a${SET}b${UNSET:-http://h:1}$${SET}$", "${EMPTY:-é}${EMPTY}"])),
    Parser(counters, || {
        texts(&["# a, comment\n,,\nDCGM_FI_DEV_GPU_TEMP ,\tgauge, In C, roughly\r\n\
                 \"dcgm_fb_used\",\"counter\",\"In \"\"MiB\"\"\"\nDCGM_FI_DRIVER_VERSION,label,\n"])
    }),
    Parser(address, || texts(&["127.0.0.1:9400", "localhost:0", ":80", "[::1]:9400"])),
];

/// Any value can be quoted, and a selector that contradicts itself selects nothing.
fn selector(bytes: &[u8]) -> bool {
    let (text, value) = two_texts(bytes);
    let metric = Metric::prometheus("gpu.power", FamilyType::Gauge);
    let attrs = Labels::from_pairs([("a", &*value)]);
    let series = SeriesView { metric: &metric, origin: &Origin::default(), attrs: &attrs };
    let escaped = value.replace('\\', "\\\\").replace('"', "\\\"");
    let exact: Selector = format!("{{a=\"{escaped}\"}}").parse().unwrap();
    assert!(exact.matches(&series) && exact.required("a") == Some(&value));

    let Ok(selector) = text.parse::<Selector>() else { return false };
    let matches = selector.matches(&series);
    assert_eq!(selector.text().parse::<Selector>().unwrap().matches(&series), matches);
    assert!(
        !matches || selector.conflicts(&selector).chain(selector.conflicts(&exact)).count() == 0
    );
    true
}

/// Quoted text matches itself and nothing longer, and an expansion is bounded by its template.
fn pattern(bytes: &[u8]) -> bool {
    let (source, text) = two_texts(bytes);
    if !text.contains("\\E") {
        let literal: Pattern = format!("\\Q{text}\\E").parse().unwrap();
        assert!(literal.matches(&text) && !literal.matches(&format!("{text}\n")));
    }
    let Ok(pattern) = source.parse::<Pattern>() else { return false };
    let captures = pattern.captures(&text);
    assert_eq!(pattern.matches(&text), captures.is_some());
    if let Some(captures) = captures {
        assert_eq!(pattern.expand(&text.replace('$', "$$"), &captures), text);
        let most = text.len() * (1 + text.matches('$').count());
        assert!(pattern.expand(&text, &captures).len() <= most);
    }
    true
}

/// Any text can be escaped, and a variable's value is never expanded again.
fn references(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let lookup = |name: &str| match name {
        "SET" => Some(text.to_string()),
        "EMPTY" => Some(String::new()),
        _ => None,
    };
    assert_eq!(variables::substitute(&text.replace("${", "$${"), lookup).unwrap(), text);
    assert_eq!(variables::substitute("${SET}", lookup).unwrap(), text);
    let Ok(expanded) = variables::substitute(&text, lookup) else { return false };
    assert!(expanded.len() <= text.len() * (1 + text.matches("${SET").count()));
    true
}

/// The rows read back from a file that quotes every cell, and an error names a line of the file.
fn counters(bytes: &[u8]) -> bool {
    let write = |counters: Counters| -> String {
        let row = |row: &gpupipe_gpu::dcgm::Counter| {
            let kind = match row.role {
                Role::Label => "label",
                Role::Metric(FamilyType::Unknown) => "untyped",
                Role::Metric(family) => family.word(),
            };
            format!("\"{}\",\"{kind}\",\"{}\"\n", row.name, row.help.replace('"', "\"\""))
        };
        counters.rows.iter().map(row).collect()
    };
    let text = String::from_utf8_lossy(bytes);
    match Counters::parse(&text).map(write) {
        Ok(file) => assert_eq!(Counters::parse(&file).map(write), Ok(file)),
        Err((line, ..)) => {
            assert!((1..=text.split(['\n', '\r']).count()).contains(&line));
            return false;
        }
    }
    true
}

fn address(bytes: &[u8]) -> bool {
    let Ok(address) = String::from_utf8_lossy(bytes).parse::<Listen>() else { return false };
    assert_eq!(address.to_string().parse(), Ok(address));
    true
}
