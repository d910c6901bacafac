//! Finds the pages in a saved file, which may hold several, with shell commands and HTTP headers
//! between them.

/// The place in a file where a page begins.
#[derive(Clone, Copy)]
pub struct PageStart {
    /// The page's offset in the file, in bytes.
    pub offset: usize,
    /// The number of lines that come before the page.
    pub lines_before: usize,
}

/// A line of a file that is left out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct SkippedLine {
    /// The line's number, counting from 1.
    pub number: usize,
    /// Why the line is left out, for the user.
    pub cause: String,
}

/// A page's first `# HELP` or `# TYPE` line. Where that line comes again after another metric
/// family, a new page begins.
struct FirstComment {
    line: Vec<u8>,
    has_other_family_followed: bool,
}

/// Whether a line is a pasted shell command, such as `$ curl localhost:9400/metrics`.
fn is_shell_command(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_whitespace();
    let is_program = |word: &str| ["curl", "curl.exe", "wget", "kubectl"].contains(&word);
    // The word `curl` alone does not make a line a command: it may be a metric's name, or be in a
    // label's value. So comments, lines with labels, and lines where a number follows the word do
    // not count.
    !line.starts_with('#')
        && !line.contains("=\"")
        && words.any(is_program)
        && words.next().is_some_and(|next| next.parse::<f64>().is_err())
}

fn word(line: &[u8], index: usize) -> Option<&[u8]> {
    line.split(|&byte| byte == b' ').nth(index)
}

/// The metric family that a `# HELP` or `# TYPE` line describes.
fn family(comment: &[u8]) -> Option<&[u8]> {
    word(comment, 2)
}

/// Finds where each page of a file begins.
///
/// Shell commands and HTTP headers are overwritten with spaces and added to `skipped`, since a
/// header such as `Age: 0` would pass for a sample.
pub fn find_page_starts(body: &mut [u8], skipped: &mut Vec<SkippedLine>) -> Vec<PageStart> {
    let mut starts = vec![PageStart { offset: 0, lines_before: 0 }];
    let mut line_end = 0;
    let mut in_headers = false;
    let mut has_samples = false;
    let mut first_comment: Option<FirstComment> = None;
    for (index, raw_line) in body.split_inclusive_mut(|&byte| byte == b'\n').enumerate() {
        let line = raw_line.trim_ascii();
        let line_start = line_end;
        line_end += raw_line.len();
        let looks_like_header = word(line, 0).is_some_and(|name| name.ends_with(b":"));
        in_headers = line.starts_with(b"HTTP/") || (in_headers && looks_like_header);

        if in_headers || (!has_samples && is_shell_command(line)) {
            let what = if in_headers { "an HTTP header" } else { "a shell command" };
            skipped.push(SkippedLine { number: index + 1, cause: format!("it is {what}") });
            for byte in raw_line.iter_mut().filter(|byte| **byte != b'\n') {
                *byte = b' ';
            }
        } else if line == b"# EOF" {
            starts.push(PageStart { offset: line_end, lines_before: index + 1 });
            first_comment = None;
            has_samples = false;
        } else if line.starts_with(b"# HELP ") || line.starts_with(b"# TYPE ") {
            let first = first_comment.get_or_insert_with(|| FirstComment {
                line: line.into(),
                has_other_family_followed: false,
            });
            if first.has_other_family_followed && first.line == line {
                starts.push(PageStart { offset: line_start, lines_before: index });
                first.has_other_family_followed = false;
                has_samples = false;
            } else if has_samples && family(&first.line) != family(line) {
                first.has_other_family_followed = true;
            }
        } else if first_comment.is_some() && !line.is_empty() && !line.starts_with(b"#") {
            has_samples = true;
        }
    }
    starts
}
