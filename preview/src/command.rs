//! `gpupipe preview`: puts saved data through a config's processors, and reports what changes.
//!
//! Nothing is started: no listener, GPU, state folder or exporter. The series store is never swept,
//! since the report covers every series that there was.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use gpupipe_exporters::prometheus::TextRenderer;
use gpupipe_model::store::Store;
use gpupipe_terminal::{Failure, counted, grouped, harmless_lines, print};

use crate::config::{self, ConfigInput, ConfigLoader, OfflinePipeline, Stage};
use crate::defaults::STORE_BYTES;
use crate::input::{Progress, Stream};
use crate::replay::Replay;
use crate::report::{self, ConfigSummary, FleetOptions, InputSummary, Report};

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
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_interval)]
    interval: Duration,
    #[command(flatten)]
    fleet: FleetOptions,
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(300);
    match humantime::parse_duration(text) {
        Ok(interval) if allowed.contains(&interval) => Ok(interval),
        _ => Err("write a duration from 1s to 5m"),
    }
}

/// Loads the pipeline to preview: the one that `--pipeline` names, the config's only one, or `main`.
fn choose_pipeline(options: &Options, load: ConfigLoader) -> Result<OfflinePipeline, Failure> {
    let Some(path) = &options.config else {
        let mut pipelines = load(ConfigInput::Text(DEFAULT_CONFIG)).map_err(Failure::Usage)?;
        return Ok(pipelines.remove(0));
    };
    let mut pipelines = config::load_pipelines(load, path, options.pipeline.as_deref())?;
    if pipelines.len() == 1 {
        return Ok(pipelines.remove(0));
    }
    let main = pipelines.iter().position(|pipeline| pipeline.name.as_deref() == Some("main"));
    let Some(main) = main else {
        let choices = config::choices(&pipelines);
        let path = path.display();
        return Err(Failure::Usage(format!("error: {path} has several pipelines; {choices}")));
    };
    Ok(pipelines.remove(main))
}

/// The result of `--print`: the processors' output as Prometheus text. An input that spans time
/// gives every sample, and an input of one moment gives each series' last value.
fn render_samples(renderer: TextRenderer, has_history: bool, progress: &Progress) -> String {
    let unsupported = renderer.unsupported();
    if unsupported.total() > 0 {
        let points = counted(unsupported.total(), "point");
        let example = unsupported.example();
        progress.note(format_args!("left out {points} that text cannot carry: {example}"));
    }
    let text = if has_history { renderer.history() } else { renderer.latest() };
    // Prometheus text has no escape for control characters, and replacing them alters the labels.
    // So they are replaced only when the output goes to a terminal, which they could control.
    if std::io::stdout().is_terminal() { harmless_lines(&text) } else { text }
}

/// Runs `gpupipe preview`, and prints its result.
pub async fn run(options: Options, load: ConfigLoader) -> Result<(), Failure> {
    if options.inputs.iter().filter(|input| *input == "-").count() > 1 {
        return Err(Failure::Usage("error: standard input can be read only once".into()));
    }
    let pipeline = choose_pipeline(&options, load)?;
    let config = ConfigSummary::of(&pipeline);
    let mut chain = Stage::chain(pipeline.stages);
    let mut store = Store::new(STORE_BYTES);
    let progress = Progress::new(&options.inputs);
    let mut stream = Stream::open(&options.inputs, options.interval, &mut store, &progress).await?;

    let mut replay = Replay::new(pipeline.registry, options.print.then(TextRenderer::default));
    replay.run(&mut stream, &mut chain, &mut store, &progress)?;
    progress.set_activity("adding up");
    if replay.clock.samples_ahead > 0 {
        progress.note(format_args!(
            "{} over 10 minutes ahead of the rest: taken to be from a wrong clock, so no window \
             was closed for them",
            counted(replay.clock.samples_ahead, "sample")
        ));
    }

    let text = if let Some(renderer) = replay.renderer.take() {
        render_samples(renderer, !replay.duration().is_zero(), &progress)
    } else {
        let input = InputSummary::of(&stream, &replay, progress.skipped_lines(), &store);
        let report = Report::new(input, &replay, &config, &options.fleet, load, &mut store);
        if options.json { report.json()? } else { report::text(&report, &config) }
    };
    // The progress bar must be cleared before the result is printed.
    drop(progress);
    print(&text)?;

    if let Some(max_series) = options.max_series
        && replay.after.peak > max_series
    {
        return Err(Failure::Runtime(format!(
            "error: the result has {} series, and --max-series allows {}",
            grouped(replay.after.peak),
            grouped(max_series)
        )));
    }
    Ok(())
}
