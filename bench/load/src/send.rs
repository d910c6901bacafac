//! Sends rounds of samples to the program under test, and times their acknowledgements.

use std::io;
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::fleet::Fleet;
use crate::http::Connection;
use crate::sink::Sink;
use crate::tally::now;

const HEAD: &str = "POST /api/v1/write HTTP/1.1\r\nHost: 127.0.0.1\r\n\
                    Content-Type: application/x-protobuf\r\nContent-Encoding: snappy\r\n\
                    X-Prometheus-Remote-Write-Version: 0.1.0";
/// How far in the future prebuilt requests are timestamped, so that none is late when it is sent.
const AHEAD_SECONDS: f64 = 15.0;

struct Request {
    /// The request's position among those of all connections, which decides when it is due.
    position: usize,
    body: Result<Vec<u8>, snap::Error>,
}

/// The requests of one connection.
type Lane<'a> = Box<dyn Iterator<Item = Request> + Send + 'a>;

/// How much to send, and how fast.
#[derive(Deserialize)]
pub(crate) struct Plan {
    rounds: u64,
    /// The number of connections. A node always uses the same connection, unless the fleet is
    /// shuffled.
    connections: usize,
    /// The rate at which to send, in samples a second. Without a rate, all requests are built
    /// first, and then sent as fast as they are accepted.
    rate: Option<f64>,
}

fn post(connection: &mut Connection, body: &[u8]) -> io::Result<()> {
    connection.write(HEAD, body)?;
    match connection.read()? {
        (status, _) if status.starts_with("HTTP/1.1 2") => Ok(()),
        (status, text) => Err(io::Error::other(status + &String::from_utf8_lossy(&text))),
    }
}

pub(crate) fn run(plan: &Plan, fleet: &mut Fleet, port: u16, sink: &Sink) -> io::Result<Value> {
    let first = fleet.round;
    let requests = fleet.requests();
    fleet.round += plan.rounds;
    let fleet = &*fleet;
    let bodies = |lane: usize, ahead: f64| {
        let of_round =
            move |round| (lane..requests).step_by(plan.connections).map(move |nth| (round, nth));
        let mut builder = fleet.builder();
        (0..plan.rounds).flat_map(of_round).map(move |(round, nth)| {
            let body = builder.body(first + round, nth, ((now() + ahead) * 1e3) as u64);
            Request { position: round as usize * requests + nth, body }
        })
    };
    let lane = |lane| -> Lane<'_> {
        match plan.rate {
            Some(_) => Box::new(bodies(lane, 0.0)),
            None => Box::new(Vec::from_iter(bodies(lane, AHEAD_SECONDS)).into_iter()),
        }
    };
    let lanes: Vec<_> = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..plan.connections).map(|nth| scope.spawn(move || lane(nth))));
        threads.into_iter().flat_map(|thread| thread.join()).collect()
    });
    if plan.rate.is_none() {
        sink.hold();
    }

    let step = plan.rate.map(|rate| fleet.series() as f64 / requests as f64 / rate);
    let began = now();
    let start = Instant::now();
    let send = |lane: Lane<'_>| {
        let mut connection = Connection::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?)?;
        let mut latencies = Vec::new();
        for Request { position, body } in lane {
            // Latency counts from when a request was due, so that a stall counts for every request
            // that it holds up.
            let due = match step {
                Some(step) => start + Duration::from_secs_f64(step * position as f64),
                None => Instant::now(),
            };
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            post(&mut connection, &body?)?;
            latencies.push(due.elapsed());
        }
        io::Result::Ok(latencies)
    };
    let latencies = std::thread::scope(|scope| {
        let threads = Vec::from_iter(lanes.into_iter().map(|lane| scope.spawn(move || send(lane))));
        threads.into_iter().flat_map(|thread| thread.join()).collect::<io::Result<Vec<_>>>()
    });
    let ended = now();
    let mut latencies = latencies?.concat();
    latencies.sort_unstable();
    let millis = |share: f64| {
        latencies
            .get((latencies.len().saturating_sub(1) as f64 * share) as usize)
            .map(|latency| latency.as_secs_f64() * 1e3)
    };
    Ok(json!({
        "samples": plan.rounds * fleet.series() as u64,
        "began": began,
        "ended": ended,
        "ack_ms": {"p50": millis(0.5), "p99": millis(0.99), "max": millis(1.0)},
    }))
}
