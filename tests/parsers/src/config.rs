//! Checks the parsers of the small languages inside a config, and of dcgm-exporter's counters file.

use gpupipe::fuzzing::substitute_variables;
use gpupipe_gpu::dcgm::{Counters, Role};
use gpupipe_model::matching::{Pattern, Selector};
use gpupipe_model::store::SeriesView;
use gpupipe_model::{FamilyType, Labels, Metric, Origin};
use gpupipe_pipeline::config::Listen;

use crate::parser::{Parser, split_first_line, text_seeds};

pub(crate) const PARSERS: &[Parser] = &[
    Parser::new(selector, || {
        text_seeds(&[
            "gpu.power{a=\"b\\n\", c!='d',}\nb",
            "{\"x y\", a=~`b|c`, \"k.8\"!~\"\\\\d\"}\n'\\",
        ])
    }),
    Parser::new(pattern, || {
        text_seeds(&[
            "(?P<first>a+?)(?i:b{1,3})|[^\\W\\d[:punct:]x-z]\\b\naab",
            "\\Q$1.\\E\\101\\x42\\x{e9}\\p{Greek}?(.*)\\z\n$1.ABé${first}$$",
        ])
    }),
    Parser::new(references, || {
        text_seeds(&["a${SET}b${UNSET:-http://h:1}$${SET}$", "${EMPTY:-é}${EMPTY}"])
    }),
    Parser::new(counters, || {
        text_seeds(&["# a, comment\n,,\nDCGM_FI_DEV_GPU_TEMP ,\tgauge, In C, roughly\r\n\
                 \"dcgm_fb_used\",\"counter\",\"In \"\"MiB\"\"\"\nDCGM_FI_DRIVER_VERSION,label,\n"])
    }),
    Parser::new(address, || text_seeds(&["127.0.0.1:9400", "localhost:0", ":80", "[::1]:9400"])),
];

/// Any label value can be quoted in a selector, and a selector that contradicts itself selects
/// nothing.
fn selector(bytes: &[u8]) -> bool {
    let (text, value) = split_first_line(bytes);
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

/// Text quoted in a regular expression matches itself and nothing longer, and the size of an
/// expanded replacement is bounded by its template.
fn pattern(bytes: &[u8]) -> bool {
    let (source, text) = split_first_line(bytes);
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

/// Any text can be escaped from `${VAR}` expansion, and a variable's value is never expanded again.
fn references(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let lookup = |name: &str| match name {
        "SET" => Some(text.to_string()),
        "EMPTY" => Some(String::new()),
        _ => None,
    };
    assert_eq!(substitute_variables(&text.replace("${", "$${"), lookup).unwrap(), text);
    assert_eq!(substitute_variables("${SET}", lookup).unwrap(), text);
    let Some(expanded) = substitute_variables(&text, lookup) else { return false };
    assert!(expanded.len() <= text.len() * (1 + text.matches("${SET").count()));
    true
}

/// The rows of a counters file survive being written with every cell quoted and parsed again, and
/// an error names a line that the file has.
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
        Err(error) => {
            assert!((1..=text.split(['\n', '\r']).count()).contains(&error.line));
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
