//! The layout of a file of pages. The fuzzer compiles this file too, so it imports nothing.

fn is_command(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_whitespace();
    let is_program = |word: &str| ["curl", "curl.exe", "wget", "kubectl"].contains(&word);
    // A metric may be called `curl`, and a label's value may mention it.
    !line.starts_with('#')
        && !line.contains("=\"")
        && words.any(is_program)
        && words.next().is_some_and(|next| next.parse::<f64>().is_err())
}

/// Finds where each page begins, as an offset and the number of lines before it. Blanks what is
/// around the pages, since a header such as `Age: 0` would pass for a sample.
pub(crate) fn survey(body: &mut [u8], skipped: &mut Vec<(usize, String)>) -> Vec<(usize, usize)> {
    let (mut starts, mut offset) = (vec![(0, 0)], 0);
    let (mut in_headers, mut has_samples) = (false, false);
    // The page's first `# HELP` or `# TYPE`, and whether another has followed its samples.
    let mut opening: Option<(Vec<u8>, bool)> = None;
    for (before, whole) in body.split_inclusive_mut(|&byte| byte == b'\n').enumerate() {
        let (line, range) = (whole.trim_ascii(), offset..offset + whole.len());
        offset = range.end;
        let is_header = |word: &[u8]| word.ends_with(b":");
        in_headers = line.starts_with(b"HTTP/")
            || in_headers && line.split(|&byte| byte == b' ').next().is_some_and(is_header);
        if in_headers || !has_samples && is_command(line) {
            let what = if in_headers { "an HTTP header" } else { "a shell command" };
            skipped.push((before + 1, format!("it is {what}")));
            whole.iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b' ');
        } else if line == b"# EOF" {
            starts.push((range.end, before + 1));
            (opening, has_samples) = (None, false);
        } else if line.starts_with(b"# HELP ") || line.starts_with(b"# TYPE ") {
            let (first, has_moved_on) = opening.get_or_insert_with(|| (line.into(), false));
            let family = |line: &'_ [u8]| line.split(|&byte| byte == b' ').nth(2).map(Vec::from);
            if *has_moved_on && first == line {
                starts.push((range.start, before));
                (*has_moved_on, has_samples) = (false, false);
            }
            *has_moved_on |= has_samples && family(first) != family(line);
        } else {
            has_samples |= opening.is_some() && !line.is_empty() && line[0] != b'#';
        }
    }
    starts
}
