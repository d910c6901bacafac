//! Sends rounds, and times their acknowledgements.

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
/// Requests that are built beforehand are stamped this much later, so that none is late when it goes.
const AHEAD_SECONDS: f64 = 15.0;

/// One connection's requests, each with its place among all.
type Lane<'a> = Box<dyn Iterator<Item = (usize, Result<Vec<u8>, snap::Error>)> + Send + 'a>;

#[derive(Deserialize)]
pub(crate) struct Plan {
    rounds: u64,
    /// A node always has the same one, unless the fleet is shuffled.
    connections: usize,
    /// Samples a second. With none, all requests are built first, and then sent as fast as they are taken.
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
    let (first, requests) = (fleet.round, fleet.requests());
    fleet.round += plan.rounds;
    let fleet = &*fleet;
    let bodies = |lane: usize, ahead: f64| {
        let own =
            move |round| (lane..requests).step_by(plan.connections).map(move |nth| (round, nth));
        let mut builder = fleet.builder();
        (0..plan.rounds).flat_map(own).map(move |(round, nth)| {
            let body = builder.body(first + round, nth, ((now() + ahead) * 1e3) as u64);
            (round as usize * requests + nth, body)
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
    plan.rate.is_none().then(|| sink.hold());

    let step = plan.rate.map(|rate| fleet.series() as f64 / requests as f64 / rate);
    let (began, start) = (now(), Instant::now());
    let send = |lane: Lane<'_>| {
        let mut connection = Connection::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?)?;
        let one = |(place, body): (usize, Result<Vec<u8>, _>)| {
            // From when it was due, so that a stall counts for every request that it holds up.
            let due = step.map_or_else(Instant::now, |own| {
                start + Duration::from_secs_f64(own * place as f64)
            });
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            post(&mut connection, &body?).map(|()| due.elapsed())
        };
        lane.map(one).collect::<io::Result<Vec<_>>>()
    };
    let waits = std::thread::scope(|scope| {
        let threads = Vec::from_iter(lanes.into_iter().map(|lane| scope.spawn(move || send(lane))));
        threads.into_iter().flat_map(|thread| thread.join()).collect::<io::Result<Vec<_>>>()
    });
    let (ended, mut waits) = (now(), waits?.concat());
    waits.sort_unstable();
    let millis = |share: f64| {
        waits
            .get((waits.len().saturating_sub(1) as f64 * share) as usize)
            .map(|own| own.as_secs_f64() * 1e3)
    };
    Ok(json!({
        "samples": plan.rounds * fleet.series() as u64,
        "began": began,
        "ended": ended,
        "ack_ms": {"p50": millis(0.5), "p99": millis(0.99), "max": millis(1.0)},
    }))
}
