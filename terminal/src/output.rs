//! How a command ends: with a result on standard output, or with a failure.

use std::io::{ErrorKind, Write};

/// Why a command ends with an error. The text is ready to print.
pub enum Failure {
    /// Bad usage or a bad config. The exit status is 2.
    Usage(String),
    /// A failure while the command ran. The exit status is 1.
    Runtime(String),
    /// The command has already reported the failure, and exits with this status.
    Status(u8),
}

/// Writes a command's result to standard output. A pipe that the reader has closed, as `head` does,
/// is not an error.
pub fn print(text: &str) -> Result<(), Failure> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::Runtime(format!("error: cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}
