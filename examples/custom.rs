//! gpupipe with a receiver and a processor of your own. See docs/components.md.
//!
//!     cargo run --example custom -- run -c examples/custom.toml

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use gpupipe::{Error, Page, Processor, Program, Receiver, Series};
use serde::Deserialize;

/// Reads a file with a rack and its coolant's temperature on each line.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Coolant {
    path: PathBuf,
    seconds: u64,
}

impl Receiver for Coolant {
    fn interval(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    fn read(&mut self, page: &mut Page) -> Result<(), Error> {
        for line in std::fs::read_to_string(&self.path)?.lines() {
            let (rack, celsius) = line.split_once(' ').ok_or("a line has no temperature")?;
            page.gauge("rack_coolant_celsius", &[("rack", rack)], celsius.parse()?);
        }
        Ok(())
    }
}

/// Corrects the sensors that are known to be off, and drops the readings of broken sensors.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Calibrate {
    offsets: std::collections::HashMap<String, f64>,
}

impl Processor for Calibrate {
    /// The correction, in degrees, that is added to each reading of the series' sensor.
    type Plan = f64;

    fn plan(&self, series: &Series<'_>) -> Option<f64> {
        let offset = self.offsets.get(series.label("rack")).copied().unwrap_or(0.0);
        (series.name() == "rack_coolant_celsius").then_some(offset)
    }

    fn apply(&self, offset: f64, celsius: f64) -> Option<f64> {
        (0.0..100.0).contains(&celsius).then_some(celsius + offset)
    }
}

fn main() -> ExitCode {
    Program::new().receiver::<Coolant>("coolant").processor::<Calibrate>("calibrate").run()
}
