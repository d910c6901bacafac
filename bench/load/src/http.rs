//! The small part of HTTP/1.1 that the programs under test use. A full library would take CPU time
//! from them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

pub(crate) struct Connection(BufReader<TcpStream>);

impl Connection {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Sends a request or response. `head` is its first line, and any headers except
    /// `Content-Length`.
    pub(crate) fn write(&mut self, head: &str, body: &[u8]) -> io::Result<()> {
        let head = format!("{head}\r\nContent-Length: {}\r\n\r\n", body.len());
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat())
    }

    /// Reads a request or response. Returns its first line and its body.
    pub(crate) fn read(&mut self) -> io::Result<(String, Vec<u8>)> {
        let mut first = String::new();
        let mut line = String::new();
        let mut length = 0;
        self.0.read_line(&mut first)?;
        while line != "\r\n" {
            line.clear();
            if self.0.read_line(&mut line)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if let Some(value) = line.to_ascii_lowercase().strip_prefix("content-length:") {
                length = value.trim().parse().map_err(io::Error::other)?;
            }
        }
        let mut body = vec![0; length];
        self.0.read_exact(&mut body)?;
        Ok((first, body))
    }
}
