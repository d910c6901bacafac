//! Every fuzz target in one binary. `FUZZ_TARGET` names the one to run, whose seeds are added to the
//! folder `FUZZ_CORPUS`. With no target it lists them.
#![no_main]

#[path = "../../tests/integration/parsers/targets/mod.rs"]
mod targets;

use std::path::Path;
use std::sync::LazyLock;

use targets::{Parser, TARGETS};

static PARSERS: LazyLock<&[Parser]> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let Some((_, parsers)) = TARGETS.iter().find(|(name, _)| *name == wanted) else {
        TARGETS.iter().for_each(|(name, _)| println!("{name}"));
        std::process::exit(if wanted.is_empty() { 0 } else { 2 });
    };
    parsers
});

fn write_seeds() {
    for (number, Parser(_, seeds)) in (0..).zip(*PARSERS) {
        let Some(corpus) = std::env::var_os("FUZZ_CORPUS") else { return };
        for (nth, seed) in seeds().into_iter().enumerate() {
            let path = Path::new(&corpus).join(format!("seed-{number}-{nth}"));
            std::fs::write(path, [vec![number], seed].concat()).expect("cannot write a seed");
        }
    }
}

// The first byte chooses among the target's parsers.
libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    if let Some((&number, bytes)) = input.split_first() {
        PARSERS[usize::from(number) % PARSERS.len()].0(bytes);
    }
});
