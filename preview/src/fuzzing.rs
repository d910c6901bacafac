//! Entry points to the private parsers of `preview` and `explain`, for the fuzzer and its tests.

use std::io;

pub use crate::explain::series::parse_series;
pub use crate::input::objects::JsonObject;
use crate::input::objects::ObjectReader;
pub use crate::input::page_starts::{PageStart, SkippedLine, find_page_starts};

/// Cuts a recording into JSON objects of less than `max_bytes` each. The numbers of the lines that
/// are left out are added to `skipped`.
pub fn split_objects(
    text: &[u8],
    max_bytes: u64,
    skipped: &mut Vec<usize>,
) -> io::Result<Vec<JsonObject>> {
    let mut reader = ObjectReader::new(text, max_bytes);
    let mut objects = Vec::new();
    while let Some(object) = reader.next(|line| skipped.push(line))? {
        objects.push(object);
    }
    Ok(objects)
}
