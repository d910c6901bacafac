//! `gpupipe profiling` and `gpupipe driver`: asking a running gpupipe to let go of something.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use clap::{Args, Subcommand};
use gpupipe_pipeline::config::{Listen, Period};
use gpupipe_receivers::control::PATIENCE;
use gpupipe_wire::http::{Access, Client, Url};
use http::{HeaderMap, HeaderValue, Method};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::Failure;
use crate::admin::ORDER_HEADER;

/// The lease of `exec`, which is renewed at a third of its length.
const EXEC_LEASE: Duration = Duration::from_secs(15);

#[derive(Args)]
pub(crate) struct Agent {
    /// The admin address of the running gpupipe
    #[arg(
        long,
        global = true,
        value_name = "ADDR",
        env = "GPUPIPE_ADMIN",
        default_value = "127.0.0.1:8888"
    )]
    admin: Listen,
}

#[derive(Args)]
pub(crate) struct Length {
    /// How long until gpupipe takes it back by itself
    #[arg(long = "for", value_name = "DURATION", default_value = "10m")]
    length: Period,
}

#[derive(Args)]
pub(crate) struct Program {
    /// The command, after `--`
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

#[derive(Subcommand)]
pub(crate) enum Profiling {
    /// Hand over the profiling counters, for a limited time
    Pause(Length),
    /// Take them back now
    Resume,
    /// Hand them over for as long as a command runs
    Exec(Program),
}

#[derive(Subcommand)]
pub(crate) enum Driver {
    /// Close the GPU driver, for a limited time
    Release(Length),
    /// Open it again now
    Resume,
    /// Close it for as long as a command runs
    Exec(Program),
}

pub(crate) async fn profiling(agent: Agent, command: Profiling) -> Result<(), Failure> {
    let admin = Admin::new(agent, "profiling", "pause")?;
    match command {
        Profiling::Pause(length) => admin.take(length).await,
        Profiling::Resume => admin.resume().await,
        Profiling::Exec(program) => admin.exec(program).await,
    }
}

pub(crate) async fn driver(agent: Agent, command: Driver) -> Result<(), Failure> {
    let admin = Admin::new(agent, "driver", "release")?;
    match command {
        Driver::Release(length) => admin.take(length).await,
        Driver::Resume => admin.resume().await,
        Driver::Exec(program) => admin.exec(program).await,
    }
}

fn failed(cause: impl std::fmt::Display) -> Failure {
    Failure::Runtime(format!("error: {cause}"))
}

struct Admin {
    client: Client,
    address: Listen,
    resource: &'static str,
    verb: &'static str,
}

impl Admin {
    fn new(
        Agent { admin: mut address }: Agent,
        resource: &'static str,
        verb: &'static str,
    ) -> Result<Self, Failure> {
        // The variable may hold what the agent listens on, such as `:8888`.
        if address.0.ip().is_unspecified() {
            address = Listen::loopback(address.0.port());
        }
        let client = Client::new([], &Access::default(), PATIENCE + Duration::from_secs(5), false)?;
        Ok(Self { client, address, resource, verb })
    }

    async fn order(&self, verb: &str, query: &str) -> Result<String, String> {
        let Self { address, resource, .. } = self;
        let url: Url = format!("http://{address}/{resource}/{verb}?{query}").parse()?;
        let headers = HeaderMap::from_iter([(ORDER_HEADER, HeaderValue::from_static("1"))]);
        let answer = self.client.send(Method::POST, &url, &headers, Default::default()).await;
        let answer = answer.map_err(|error| {
            format!("cannot reach gpupipe at {address} ({error}). Is it running? Give its admin address with --admin")
        })?;
        let text = String::from_utf8_lossy(&answer.body).trim_end().to_owned();
        match answer.status.as_u16() {
            200 if text.starts_with("receiver") => Ok(text),
            400 | 403 | 409 => Err(text),
            _ => {
                Err(format!("{address} is not the admin server of a gpupipe: {}", answer.summary()))
            }
        }
    }

    async fn take(&self, Length { length: Period(length) }: Length) -> Result<(), Failure> {
        let done = self
            .order(self.verb, &format!("for={}ms", length.as_millis()))
            .await
            .map_err(failed)?;
        let (resource, length) = (self.resource, humantime::format_duration(length));
        writeln!(
            std::io::stdout(),
            "{done}\nThis ends in {length}, or with `gpupipe {resource} resume`."
        )
        .ok();
        Ok(())
    }

    async fn resume(&self) -> Result<(), Failure> {
        let done = self.order("resume", "").await.map_err(failed)?;
        writeln!(std::io::stdout(), "{done}").ok();
        Ok(())
    }

    async fn exec(&self, Program { words }: Program) -> Result<(), Failure> {
        let holder = format!("holder=exec-{:016x}", fastrand::u64(..));
        let lease = format!("{holder}&for={}s", EXEC_LEASE.as_secs());
        self.order(self.verb, &lease).await.map_err(failed)?;
        let renew = async {
            loop {
                tokio::time::sleep(EXEC_LEASE / 3).await;
                // The agent may be restarting; the next renewal gives it the lease again.
                if let Err(cause) = self.order(self.verb, &lease).await {
                    tracing::warn!("{cause}");
                }
            }
        };
        let outcome = tokio::select! {
            outcome = run(&words) => outcome,
            never = renew => never,
        };
        if let Err(cause) = self.order("resume", &holder).await {
            tracing::warn!("{cause}");
        }
        outcome
    }
}

/// Fails with the command's own status, as a shell would give it.
async fn run(words: &[OsString]) -> Result<(), Failure> {
    let [program, arguments @ ..] = words else { return Ok(()) };
    let listen = |kind| signal(kind).map_err(failed);
    // The terminal sends Ctrl-C to the command too, and the lease must outlast it.
    let (_interrupt, mut terminate) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    let child = tokio::process::Command::new(program).args(arguments).spawn();
    let mut child =
        child.map_err(|error| failed(format!("cannot run {}: {error}", program.display())))?;
    let status = loop {
        tokio::select! {
            status = child.wait() => break status.map_err(failed)?,
            _ = terminate.recv() => {
                let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
                pid.map(|pid| kill_process(pid, Signal::TERM));
            }
        }
    };
    match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(()),
        code => Err(Failure::Status(code.and_then(|code| code.try_into().ok()).unwrap_or(1))),
    }
}
