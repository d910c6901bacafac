//! Runs each parser's check on its seeds and on mutations of them. Every run tries the same inputs.

use fastrand::Rng;

use crate::{Parser, TARGETS};

/// How many mutated inputs each parser is given.
const MUTANTS: usize = 1000;
/// Text to insert into inputs, separated by spaces: the punctuation that parsers look for, and
/// numbers at the edges of their types.
const TOKENS: &str = "\" \\ { } , = # \n \r : / $ ${ ( ) [ ] - . 0 -1 1e999 NaN é \u{feff} \
                      4294967296 18446744073709551615";

/// Makes one random edit: it deletes, truncates, repeats, inserts a token, fills, splices in part
/// of a seed, or flips a bit.
fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let end = (start + rng.usize(1..12)).min(input.len());
    let (range, replacement) = match rng.u8(..8) {
        0 => (start..end, Vec::new()),
        1 => (start..input.len(), Vec::new()),
        2 => (start..start, input[start..end].to_vec()),
        3 => (start..start, rng.choice(TOKENS.split(' ').collect::<Vec<_>>()).unwrap().into()),
        4 => (start..end, vec![rng.choice([0, 0x7f, 0x80, 0xff]).unwrap(); end - start]),
        5 => {
            let seed = rng.choice(seeds).unwrap();
            (start..end, seed.iter().skip(rng.usize(..=seed.len())).take(24).copied().collect())
        }
        _ => {
            let flipped = input.get(start).unwrap_or(&0) ^ (1 << rng.u8(..8));
            (start..end.min(start + 1), vec![flipped])
        }
    };
    input.splice(range, replacement);
}

fn check_seeds_and_mutants(name: &str, parser: &Parser) {
    let accepts = |input: &[u8]| {
        std::panic::catch_unwind(|| (parser.check)(input))
            .unwrap_or_else(|_| panic!("{name} fails on {}", input.escape_ascii()))
    };
    let seeds = (parser.seeds)();
    for seed in &seeds {
        assert!(accepts(seed), "{name} refuses {}", seed.escape_ascii());
    }
    let mut rng = Rng::with_seed(1);
    let mut accepted = 0;
    for mut input in seeds.iter().cloned().cycle().take(MUTANTS) {
        for _ in 0..rng.u8(1..4) {
            mutate(&mut input, &seeds, &mut rng);
        }
        if accepts(&input) {
            accepted += 1;
        }
    }
    // Require that the parser accepted some inputs. Most properties apply only to accepted inputs,
    // so a parser that refused them all would go untested.
    assert!(accepted > MUTANTS / 100, "{name} accepts only {accepted}");
}

#[test]
fn every_parser_keeps_its_properties() {
    std::thread::scope(|scope| {
        for target in TARGETS {
            for (number, parser) in target.parsers.iter().enumerate() {
                let name = format!("parser {number} of `{}`", target.name);
                scope.spawn(move || check_seeds_and_mutants(&name, parser));
            }
        }
    });
}
