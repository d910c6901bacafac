//! The URL that `scrape` makes of a target's address and labels.

use gpupipe_receivers::Checks;

use super::{Parser, texts};

pub(super) const PARSERS: &[Parser] = &[Parser(Checks::target_file, || {
    texts(&[
        "- {targets: [&a h, *a], labels: &b {c: d}}\n- labels: *b\n---",
        r#"[{"targets":["h:1","[::1]:2","h"],"labels":{"__scheme__":"https","__param_a":"&","b":null}}]"#,
        "- targets: [h:1, 10.0.0.1:9400]\n  labels:\n    __metrics_path__: /a b\n    instance: é\n",
    ])
})];
