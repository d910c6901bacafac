//! Runs the checks of `tests/parsers` under libFuzzer, with every fuzz target in one binary.
//!
//! `FUZZ_TARGET` names the target to run, and its seeds are added to the folder `FUZZ_CORPUS`. With
//! no target, the binary lists the targets' names.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use gpupipe_test_parsers::{Parser, TARGETS};

/// The parsers of the target that `FUZZ_TARGET` names.
static PARSERS: LazyLock<&[Parser]> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let Some(target) = TARGETS.iter().find(|target| target.name == wanted) else {
        for target in TARGETS {
            println!("{}", target.name);
        }
        std::process::exit(if wanted.is_empty() { 0 } else { 2 });
    };
    target.parsers
});

/// Writes each parser's seeds to the corpus, behind the byte that selects that parser.
fn write_seeds() {
    // Look up the parsers before the corpus folder, because that lookup prints the targets' names
    // when no target is chosen, and must do so even with no corpus.
    let parsers = *PARSERS;
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS") else { return };
    for (number, parser) in (0..).zip(parsers) {
        for (index, seed) in (parser.seeds)().into_iter().enumerate() {
            let path = Path::new(&corpus).join(format!("seed-{number}-{index}"));
            std::fs::write(path, [vec![number], seed].concat()).expect("cannot write a seed");
        }
    }
}

// The first byte of an input chooses among the target's parsers.
libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    if let Some((&number, bytes)) = input.split_first() {
        let parser = &PARSERS[usize::from(number) % PARSERS.len()];
        (parser.check)(bytes);
    }
});
