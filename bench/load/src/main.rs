//! Sends a synthetic fleet as remote write, and is the backend too. It shares no code with gpupipe.
//!
//! `bench/yardstick/scale.py` drives it. The first line of its input is a [`Setup`], and each further
//! one an [`Order`], as JSON. It answers each with a line.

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
    /// On loopback: that of the program under test, and the one to take its output on.
    port: u16,
    sink: u16,
    shape: Shape,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Send(send::Plan),
    /// What has been sent and received so far, by metric.
    Tally,
    /// When the backend last had a request.
    Last,
}

fn main() -> io::Result<()> {
    let mut lines = io::stdin().lines();
    let setup: Setup = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
    let (sink, mut fleet) = (Sink::start(setup.sink)?, Fleet::new(setup.shape));
    println!("{{}}");
    for line in lines {
        let answer = match serde_json::from_str(&line?)? {
            Order::Send(plan) => send::run(&plan, &mut fleet, setup.port, &sink)?,
            Order::Tally => {
                let (received, schemas) = sink.tally()?;
                json!({"sent": fleet.sent(), "received": received, "schemas": schemas})
            }
            Order::Last => json!({"received": sink.last()}),
        };
        println!("{answer}");
    }
    Ok(())
}
