//! The fuzzer's checks on their seeds and on mutations of them. Every run tries the same inputs.

mod targets;

use fastrand::Rng;
use targets::{Parser, TARGETS};

const MUTANTS: usize = 1000;
/// What parsers look for, and numbers at the edges of their types.
const TOKENS: &str = "\" \\ { } , = # \n \r : / $ ${ ( ) [ ] - . 0 -1 1e999 NaN é \u{feff} \
                      4294967296 18446744073709551615";

fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut Rng) {
    let at = rng.usize(..=input.len());
    let end = (at + rng.usize(1..12)).min(input.len());
    let (replaced, with) = match rng.u8(..8) {
        0 => (at..end, Vec::new()),
        1 => (at..input.len(), Vec::new()),
        2 => (at..at, input[at..end].to_vec()),
        3 => (at..at, rng.choice(TOKENS.split(' ').collect::<Vec<_>>()).unwrap().into()),
        4 => (at..end, vec![rng.choice([0, 0x7f, 0x80, 0xff]).unwrap(); end - at]),
        5 => {
            let other = rng.choice(seeds).unwrap();
            (at..end, other.iter().skip(rng.usize(..=other.len())).take(24).copied().collect())
        }
        _ => (at..end.min(at + 1), vec![input.get(at).unwrap_or(&0) ^ 1 << rng.u8(..8)]),
    };
    input.splice(replaced, with);
}

fn exercise(name: &str, Parser(check, seeds): &Parser) {
    let accepts = |input: &[u8]| {
        std::panic::catch_unwind(|| check(input))
            .unwrap_or_else(|_| panic!("{name} fails on {}", input.escape_ascii()))
    };
    let (seeds, mut rng, mut accepted) = (seeds(), Rng::with_seed(1), 0);
    for seed in &seeds {
        assert!(accepts(seed), "{name} refuses {}", seed.escape_ascii());
    }
    for mut input in seeds.iter().cloned().cycle().take(MUTANTS) {
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut input, &seeds, &mut rng));
        accepted += usize::from(accepts(&input));
    }
    // Most properties are about what is accepted.
    assert!(accepted > MUTANTS / 100, "{name} accepts only {accepted}");
}

#[test]
fn every_parser_keeps_its_properties() {
    std::thread::scope(|scope| {
        for (target, parsers) in TARGETS {
            for (number, parser) in parsers.iter().enumerate() {
                scope.spawn(move || exercise(&format!("parser {number} of `{target}`"), parser));
            }
        }
    });
}
