//! A load generator that sends a synthetic fleet as remote write, and is also the backend that
//! receives the output. It shares no code with gpupipe.
//!
//! `bench/yardstick/scale.py` drives it with lines of JSON on standard input: first a [`Setup`],
//! and then any number of [`Command`]s. Each is answered with one line of JSON.

mod fleet;
mod http;
mod send;
mod sink;
mod tally;

use std::io;

use fleet::{Fleet, Shape};
use serde::Deserialize;
use serde_json::json;
use sink::Sink;

#[derive(Deserialize)]
struct Setup {
    /// The loopback port of the program under test.
    port: u16,
    /// The loopback port on which to receive that program's output.
    sink: u16,
    shape: Shape,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Command {
    /// Send rounds of samples, and report the times of their acknowledgements, or else the first
    /// `error`.
    Send(send::Plan),
    /// Report what has been sent and received so far, by metric.
    Tally,
    /// Report when the backend last received a request.
    Last,
}

fn main() -> io::Result<()> {
    let mut lines = io::stdin().lines();
    let setup: Setup = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
    let sink = Sink::start(setup.sink)?;
    let mut fleet = Fleet::new(setup.shape);
    println!("{{}}");
    for line in lines {
        let answer = match serde_json::from_str(&line?)? {
            Command::Send(plan) => send::run(&plan, &mut fleet, setup.port, &sink)
                .unwrap_or_else(|error| json!({"error": error.to_string()})),
            Command::Tally => {
                let (received, schemas) = sink.tally()?;
                json!({"sent": fleet.sent(), "received": received, "schemas": schemas})
            }
            Command::Last => json!({"received": sink.last()}),
        };
        println!("{answer}");
    }
    Ok(())
}
