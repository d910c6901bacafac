//! `gpupipe preview`: puts saved data through a config's processors, and reports what changes.
//!
//! Nothing is started: no listener, GPU, checkpoint or exporter. The store is never swept, since
//! the report is about every series that there was.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use gpupipe_exporters::prometheus::TextRenderer;
use gpupipe_model::store::Store;
use gpupipe_terminal::Failure;
use gpupipe_terminal::{counted, grouped, harmless_lines};

use crate::config::{self, ConfigInput, ConfigLoader, OfflinePipeline, Stage};
use crate::defaults::STORE_BYTES;
use crate::input::{Progress, Stream};
use crate::replay::Replay;
use crate::report::{self, Findings, Report, Setup};

const DEFAULT_CONFIG: &str = "[processors.gpu_normalize]";

/// The arguments of `gpupipe preview`.
#[derive(Args)]
pub struct Options {
    /// Saved pages, OTLP JSON or recordings, gzipped or not; a page's URL; or - for standard input
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<OsString>,
    /// A config, or just its [processors.*] tables [default: gpu_normalize alone]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The pipeline whose processors run [default: the only one, or `main`]
    #[arg(long, value_name = "NAME", requires = "config")]
    pipeline: Option<String>,
    /// Write only the resulting samples, as Prometheus text
    #[arg(long, conflicts_with_all = ["json", "fleet"])]
    print: bool,
    /// Write the report as JSON
    #[arg(long)]
    json: bool,
    /// Exit with 1 if more series than this are live at once in the result
    #[arg(long, value_name = "N")]
    max_series: Option<u64>,
    /// The time between one node's pages, if they have no timestamps
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = interval)]
    interval: Duration,
    #[command(flatten)]
    fleet: report::FleetOptions,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let parsed = humantime::parse_duration(text).ok();
    let allowed = Duration::from_secs(1)..=Duration::from_secs(300);
    parsed.filter(|own| allowed.contains(own)).ok_or("write a duration from 1s to 5m")
}

fn choose(options: &Options, load: ConfigLoader) -> Result<OfflinePipeline, Failure> {
    let Some(path) = &options.config else {
        let mut pipelines = load(ConfigInput::Text(DEFAULT_CONFIG)).map_err(Failure::Usage)?;
        return Ok(pipelines.remove(0));
    };
    let pipelines = config::load_pipelines(load, path, options.pipeline.as_deref())?;
    let is_alone = pipelines.len() == 1;
    let choices = config::choices(&pipelines);
    let found =
        pipelines.into_iter().find(|pipeline| is_alone || pipeline.name.as_deref() == Some("main"));
    let path = path.display();
    found.ok_or_else(|| Failure::Usage(format!("error: {path} has several pipelines; {choices}")))
}

fn samples(renderer: TextRenderer, has_history: bool, progress: &Progress) -> String {
    let lost = renderer.unsupported();
    if lost.total() > 0 {
        let points = counted(lost.total(), "point");
        progress.note(format_args!("left out {points} that text cannot carry: {}", lost.example()));
    }
    let text = if has_history { renderer.history() } else { renderer.latest() };
    // The format has no way to escape them, so only a terminal is spared the true bytes.
    if std::io::stdout().is_terminal() { harmless_lines(&text) } else { text }
}

/// Runs `gpupipe preview`, and prints its result.
pub async fn run(options: Options, load: ConfigLoader) -> Result<(), Failure> {
    if options.inputs.iter().filter(|input| *input == "-").count() > 1 {
        return Err(Failure::Usage("error: standard input can be read only once".into()));
    }
    let line = choose(&options, load)?;
    let setup = Setup::of(&line, load);
    let (mut chain, mut store) = (Stage::chain(line.stages), Store::new(STORE_BYTES));
    let progress = Progress::new(&options.inputs);
    let mut stream = Stream::open(&options.inputs, options.interval, &mut store, &progress).await?;
    let mut replay = Replay {
        renderer: options.print.then(TextRenderer::default),
        registry: line.registry,
        ..Replay::default()
    };
    replay.run(&mut stream, &mut chain, &mut store, &progress)?;
    progress.doing("adding up");
    if replay.clock.ahead > 0 {
        progress.note(format_args!(
            "{} over 10 minutes ahead of the rest: taken to be from a wrong clock, so no window \
             was closed for them",
            counted(replay.clock.ahead, "sample")
        ));
    }
    let text = match replay.renderer.take() {
        Some(renderer) => samples(renderer, !replay.duration().is_zero(), &progress),
        None => {
            let skipped = progress.skipped();
            let findings = Findings { setup, stream: &stream, replay: &replay, skipped };
            let report = Report::new(findings, &options.fleet, &mut store);
            if options.json { report.json()? } else { report.text() }
        }
    };
    drop(progress);
    gpupipe_terminal::print(&text)?;
    match options.max_series.filter(|&most| replay.after.peak > most) {
        Some(most) => Err(Failure::Runtime(format!(
            "error: the result has {} series, and --max-series allows {}",
            grouped(replay.after.peak),
            grouped(most)
        ))),
        None => Ok(()),
    }
}
