//! Parses the command line, runs the command, and turns its result into an exit status.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use gpupipe_preview::{self as preview, explain};
use gpupipe_terminal::{Failure, counted, print};

use crate::config::{self, Plan, Source};
use crate::{demo, discover, doctor, handover, logs, service};

/// A metrics pipeline for GPU fleets.
#[derive(Parser)]
#[command(name = "gpupipe", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logs: logs::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run the pipelines of a config file until SIGTERM or Ctrl-C
    Run {
        /// The config file [default: find this machine's GPUs, and serve them on 127.0.0.1:9400]
        #[arg(short, long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Validate a config file, without touching the network or a GPU
    Check {
        /// The config file
        #[arg(short, long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Put saved pages, recordings or a URL through a config's processors, and say what changes
    Preview(preview::Options),
    /// Say what each processor and rule of a config does to one series
    Explain(explain::Options),
    /// Put a simulated GPU fleet through the real pipeline; needs nothing else
    Demo(demo::Options),
    /// Say what this machine offers, and how to fix each gap
    Doctor(doctor::Options),
    /// Have a running gpupipe hand the profiling counters to Nsight, and take them back
    Profiling {
        #[command(flatten)]
        agent: handover::Agent,
        #[command(subcommand)]
        command: handover::Profiling,
    },
    /// Have a running gpupipe let go of the GPU driver, so that a GPU can be reset
    Driver {
        #[command(flatten)]
        agent: handover::Agent,
        #[command(subcommand)]
        command: handover::Driver,
    },
    /// Print the config file's JSON Schema, for editors
    Schema,
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
}

fn load(path: &Path) -> Result<(Plan, Source), Failure> {
    let source = Source::read(path).map_err(Failure::Usage)?;
    let plan = config::plan(&source).map_err(Failure::Usage)?;
    Ok((plan, source))
}

async fn execute(command: Command) -> Result<(), Failure> {
    match command {
        Command::Run { config: Some(path) } => {
            let (plan, source) = load(&path)?;
            service::run(plan, Some(source)).await
        }
        Command::Run { config: None } => service::run(discover::plan().await?, None).await,
        Command::Check { config: path } => {
            let (Plan { graph, .. }, _) = load(&path)?;
            let count = |number: usize, what| counted(number as u64, what);
            let parts = [
                count(graph.receivers.len(), "receiver"),
                count(graph.pipelines.len(), "pipeline"),
                count(graph.exporters.len(), "exporter"),
            ];
            // A failed write is ignored: the result of `check` is its exit status.
            writeln!(std::io::stdout(), "{} is valid: {}", path.display(), parts.join(", ")).ok();
            Ok(())
        }
        Command::Preview(options) => preview::run(options, config::load_processors).await,
        Command::Explain(options) => explain::run(&options, config::load_processors),
        Command::Demo(options) => {
            service::run(demo::plan(&options).map_err(Failure::Usage)?, None).await
        }
        Command::Doctor(options) => doctor::run(options).await,
        Command::Profiling { agent, command } => handover::profiling(agent, command).await,
        Command::Driver { agent, command } => handover::driver(agent, command).await,
        Command::Schema => print(&format!("{:#}\n", config::schema())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gpupipe", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    }
}

pub(crate) fn main() -> ExitCode {
    let cli = Cli::parse();
    cli.logs.install(matches!(cli.command, Command::Preview(_) | Command::Explain(_)));
    let (message, status) = match service::block_on(execute(cli.command)) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Status(status)) => return ExitCode::from(status),
        Err(Failure::Runtime(message)) => (message, 1),
        Err(Failure::Usage(message)) => (message, 2),
    };
    cli.logs.report_exit(&message);
    ExitCode::from(status)
}
