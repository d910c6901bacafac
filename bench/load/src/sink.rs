//! The backend, which receives the output of the program under test and tallies its samples.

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
    /// Each distinct list of label names that a series has had, with a space after each name.
    schemas: HashSet<Vec<u8>>,
    /// Request bodies that have not been tallied yet.
    held: Vec<Vec<u8>>,
    /// Whether tallying is put off, to save CPU time during a run.
    is_holding: bool,
    /// When the last request arrived, in seconds since 1970.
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

/// Reads the next protobuf field, which must be length-delimited. Returns its tag and content.
fn field<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (tag, length) = (*bytes.split_off_first()?, varint(bytes)?);
    Some((tag, bytes.split_off(..length)?))
}

impl State {
    /// Tallies the samples of a request body. Returns `None` if it is not remote write.
    fn count(&mut self, body: &[u8]) -> Option<()> {
        let size = snap::raw::decompress_len(body).ok()?;
        self.plain.resize(size.max(self.plain.len()), 0);
        snap::raw::Decoder::new().decompress(body, &mut self.plain).ok()?;
        let mut request = &self.plain[..size];
        let mut schema = Vec::new();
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
                            Some(tally) => tally.record(value),
                            None => self.by_name.entry(name.into()).or_default().record(value),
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

    /// Tallies the held bodies. A body that cannot be read stays held, so that it fails the run.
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
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
        let sink = Self::default();
        let shared = sink.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let sink = shared.clone();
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

    /// Puts off tallying until the next [`tally`](Self::tally), which leaves the CPU to the program
    /// under test.
    pub(crate) fn hold(&self) {
        self.0.lock().is_holding = true;
    }

    /// When the last request arrived, in seconds since 1970.
    pub(crate) fn last(&self) -> f64 {
        self.0.lock().last
    }

    /// Returns the tally of each metric, and the distinct lists of label names.
    pub(crate) fn tally(&self) -> io::Result<(Value, Vec<String>)> {
        let mut state = self.0.lock();
        state.is_holding = false;
        state.catch_up()?;
        let schemas = state.schemas.iter().map(|schema| String::from_utf8_lossy(schema).into());
        Ok((json!(state.by_name), schemas.collect()))
    }
}
