//! Entry points to the private parsers of `preview` and `explain`, for the fuzzer and its tests.

use std::io;

use gpupipe_model::store::Store;
use gpupipe_model::{Batch, Timestamp};

use crate::explain::series;
use crate::input::{objects, survey};

/// Finds where each page of a file begins, as a byte offset and the number of lines before it.
/// Lines that belong to no page are blanked, and added to `skipped`.
pub fn find_pages(body: &mut [u8], skipped: &mut Vec<(usize, String)>) -> Vec<(usize, usize)> {
    survey::survey(body, skipped)
}

/// Cuts a recording into JSON objects, each with the number of its first line. The numbers of the
/// lines that are left out are added to `skipped`.
pub fn split_objects(
    text: &[u8],
    max_bytes: u64,
    skipped: &mut Vec<usize>,
) -> io::Result<Vec<(usize, Vec<u8>)>> {
    let mut reader = objects::Objects::new(text, max_bytes);
    let mut found = Vec::new();
    while let Some(object) = reader.next(|line| skipped.push(line))? {
        found.push(object);
    }
    Ok(found)
}

/// Parses the series argument of `gpupipe explain` into a batch of one sample.
pub fn parse_series(text: &str, now: Timestamp, store: &mut Store) -> Result<Batch, String> {
    series::read(text, now, store)
}
