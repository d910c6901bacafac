//! Checks the parser of target files, and the URL that `scrape` makes of each target.

use gpupipe_receivers::Checks;

use crate::parser::{Parser, text_seeds};

pub(crate) const PARSERS: &[Parser] = &[Parser::new(Checks::target_file, || {
    text_seeds(&[
        "- {targets: [&a h, *a], labels: &b {c: d}}\n- labels: *b\n---",
        r#"[{"targets":["h:1","[::1]:2","h"],"labels":{"__scheme__":"https","__param_a":"&","b":null}}]"#,
        "- targets: [h:1, 10.0.0.1:9400]\n  labels:\n    __metrics_path__: /a b\n    instance: é\n",
    ])
})];
