//! As much of HTTP/1.1 as the programs under test use. A library would take cores from them.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

pub(crate) struct Connection(BufReader<TcpStream>);

impl Connection {
    pub(crate) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true).map(|()| Self(BufReader::new(stream)))
    }

    /// `head` is the first line, and any headers but the length.
    pub(crate) fn write(&mut self, head: &str, body: &[u8]) -> io::Result<()> {
        let head = format!("{head}\r\nContent-Length: {}\r\n\r\n", body.len());
        self.0.get_mut().write_all(&[head.as_bytes(), body].concat())
    }

    /// A request's or a response's first line, and its body.
    pub(crate) fn read(&mut self) -> io::Result<(String, Vec<u8>)> {
        let (mut first, mut line, mut length) = (String::new(), String::new(), 0);
        self.0.read_line(&mut first)?;
        while line != "\r\n" {
            line.clear();
            if self.0.read_line(&mut line)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            } else if let Some(value) = line.to_ascii_lowercase().strip_prefix("content-length:") {
                length = value.trim().parse().map_err(io::Error::other)?;
            }
        }
        let mut body = vec![0; length];
        self.0.read_exact(&mut body).map(|()| (first, body))
    }
}
