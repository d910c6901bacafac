//! The backend.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use ahash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::http::Connection;
use crate::tally::{Tally, now};

#[derive(Default)]
struct State {
    by_name: HashMap<String, Tally>,
    /// Each list of label names that a series has had, with a space after each name.
    schemas: HashSet<Vec<u8>>,
    /// Bodies that have yet to be tallied.
    held: Vec<Vec<u8>>,
    is_holding: bool,
    /// When the last came.
    last: f64,
    plain: Vec<u8>,
}

#[derive(Clone, Default)]
pub(crate) struct Sink(Arc<Mutex<State>>);

fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    Some(value)
}

/// The tag and content of the next field, which must have a length.
fn field<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (tag, length) = (*bytes.split_off_first()?, varint(bytes)?);
    Some((tag, bytes.split_off(..length)?))
}

impl State {
    fn count(&mut self, body: &[u8]) -> Option<()> {
        let size = snap::raw::decompress_len(body).ok()?;
        self.plain.resize(size.max(self.plain.len()), 0);
        snap::raw::Decoder::new().decompress(body, &mut self.plain).ok()?;
        let (mut request, mut schema) = (&self.plain[..size], Vec::new());
        while !request.is_empty() {
            let (0x0a, mut series) = field(&mut request)? else { continue };
            let mut name = "";
            schema.clear();
            while !series.is_empty() {
                match field(&mut series)? {
                    (0x0a, mut label) => {
                        let (_, key) = field(&mut label)?;
                        schema.extend_from_slice(key);
                        schema.push(b' ');
                        if key == b"__name__" {
                            name = str::from_utf8(field(&mut label)?.1).ok()?;
                        }
                    }
                    (0x12, sample) => {
                        let bits = sample.strip_prefix(&[0x09]).and_then(<[u8]>::first_chunk);
                        let value = bits.map_or(0.0, |bits| f64::from_le_bytes(*bits));
                        match self.by_name.get_mut(name) {
                            Some(tally) => tally.note(value),
                            None => self.by_name.entry(name.into()).or_default().note(value),
                        }
                    }
                    _ => {}
                }
            }
            if !self.schemas.contains(&schema) {
                self.schemas.insert(schema.clone());
            }
        }
        Some(())
    }

    /// A body that cannot be read stays, and so fails the run.
    fn catch_up(&mut self) -> io::Result<()> {
        while let Some(body) = self.held.pop() {
            if self.count(&body).is_none() {
                self.held.push(body);
                return Err(io::Error::other("the output is not remote write"));
            }
        }
        Ok(())
    }
}

impl Sink {
    pub(crate) fn start(port: u16) -> io::Result<Self> {
        let (listener, sink) = (TcpListener::bind((Ipv4Addr::LOCALHOST, port))?, Self::default());
        let own = sink.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let sink = own.clone();
                std::thread::spawn(move || sink.serve(Connection::new(stream)?));
            }
        });
        Ok(sink)
    }

    fn serve(&self, mut connection: Connection) -> io::Result<()> {
        loop {
            let (_, body) = connection.read()?;
            connection.write("HTTP/1.1 200 OK", &[])?;
            let mut state = self.0.lock();
            state.last = now();
            state.held.push(body);
            if !state.is_holding {
                state.catch_up()?;
            }
        }
    }

    /// Leaves the cores to the program under test, until the next [`tally`](Self::tally).
    pub(crate) fn hold(&self) {
        self.0.lock().is_holding = true;
    }

    /// When the last request came.
    pub(crate) fn last(&self) -> f64 {
        self.0.lock().last
    }

    /// The tallies by metric, and the schemas.
    pub(crate) fn tally(&self) -> io::Result<(Value, Vec<String>)> {
        let mut state = self.0.lock();
        state.is_holding = false;
        state.catch_up()?;
        let schemas = state.schemas.iter().map(|own| String::from_utf8_lossy(own).into());
        Ok((json!(state.by_name), schemas.collect()))
    }
}
