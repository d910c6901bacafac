//! `gpupipe profiling` and `gpupipe driver`: ask a running gpupipe to release the profiling counters
//! or the GPU driver.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use gpupipe_net::http::{Client, ClientSettings, ClientTls, Credentials, Headers, Proxy, Url};
use gpupipe_pipeline::component::Context;
use gpupipe_pipeline::config::{Listen, Period};
use gpupipe_pipeline::metrics::{Registry, Role};
use gpupipe_receivers::control::REPLY_TIMEOUT;
use gpupipe_terminal::Failure;
use http::{HeaderMap, HeaderValue, Method};
use rustix::process::{Pid, Signal, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use crate::admin::COMMAND_HEADER;

/// How long `exec` takes the counters or the driver for. The lease is renewed after a third of this.
const EXEC_LEASE: Duration = Duration::from_secs(15);

#[derive(Args)]
pub(crate) struct Agent {
    /// The admin address of the running gpupipe, or its URL
    #[arg(
        long,
        global = true,
        value_name = "ADDR",
        env = "GPUPIPE_ADMIN",
        hide_env_values = true,
        default_value = "127.0.0.1:8888"
    )]
    admin: String,
    /// A file with a token of its `admin_auth`, which is needed from another machine
    #[arg(long, global = true, value_name = "FILE", env = "GPUPIPE_ADMIN_TOKEN_FILE")]
    token_file: Option<PathBuf>,
    /// The authority that signed its certificate; with this, an address means https
    #[arg(long, global = true, value_name = "FILE", env = "GPUPIPE_ADMIN_CA_FILE")]
    ca_file: Option<PathBuf>,
    /// The name in its certificate, if that is not the host of --admin
    #[arg(long, global = true, value_name = "NAME", env = "GPUPIPE_ADMIN_SERVER_NAME")]
    server_name: Option<String>,
    /// The certificate to show it
    #[arg(long, global = true, value_name = "FILE", requires = "key_file")]
    cert_file: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, global = true, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
}

impl Agent {
    fn url(&self) -> Result<Url, String> {
        if self.admin.contains("://") {
            return self.admin.parse();
        }
        // The error does not quote the address, since the address may have a password in it.
        let wrong = "this is neither an address such as 127.0.0.1:8888, nor a URL";
        let mut address: Listen = self.admin.parse().map_err(|_| wrong)?;
        // `GPUPIPE_ADMIN` may hold the agent's listen address, such as `:8888`, which names no host.
        if address.0.ip().is_unspecified() {
            address = Listen::loopback(address.0.port());
        }
        format!("{}://{address}", if self.ca_file.is_some() { "https" } else { "http" }).parse()
    }

    fn client_settings(self) -> Result<ClientSettings, Failure> {
        let tls = ClientTls {
            ca_file: self.ca_file.unwrap_or_default(),
            cert_file: self.cert_file.unwrap_or_default(),
            key_file: self.key_file.unwrap_or_default(),
            server_name: self.server_name.unwrap_or_default(),
            insecure_skip_verify: None,
        };
        let auth = Credentials::of_token_file(self.token_file.unwrap_or_default());
        let meter = Registry::default().meter(Role::Exporter, "--admin");
        let context = Context::new(meter, Path::new(""));
        ClientSettings::new(Headers::default(), tls, auth, Proxy::default(), &context)
            .map_err(|error| Failure::Usage(format!("error: {}; {}", error.cause, error.fix)))
    }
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
    url: Url,
    resource: &'static str,
    verb: &'static str,
}

impl Admin {
    fn new(agent: Agent, resource: &'static str, verb: &'static str) -> Result<Self, Failure> {
        let url =
            agent.url().map_err(|cause| Failure::Usage(format!("error: --admin: {cause}")))?;
        let named = [&agent.token_file, &agent.ca_file, &agent.cert_file, &agent.key_file];
        for (flag, path) in ["token", "ca", "cert", "key"].into_iter().zip(named) {
            if let Some(Err(error)) = path.as_ref().map(std::fs::File::open) {
                return Err(Failure::Usage(format!("error: cannot read --{flag}-file: {error}")));
            }
        }
        let timeout = REPLY_TIMEOUT + Duration::from_secs(5);
        Ok(Self {
            client: Client::new([&url], &agent.client_settings()?, timeout, false)
                .map_err(failed)?,
            url,
            resource,
            verb,
        })
    }

    async fn send_command(&self, verb: &str, query: &str) -> Result<String, String> {
        let address = self.url.host_and_port();
        let resource = self.resource;
        let url = self.url.on_same_server(&format!("/{resource}/{verb}?{query}"));
        let url = url.ok_or("the order is not a valid URL")?;
        let headers = HeaderMap::from_iter([(COMMAND_HEADER, HeaderValue::from_static("1"))]);
        let answer = self.client.send(Method::POST, &url, &headers, Default::default()).await;
        let answer = answer.map_err(|error| {
            format!("cannot reach gpupipe at {address} ({error}). Is it running? Give its admin address with --admin")
        })?;
        let text = String::from_utf8_lossy(&answer.body).trim_end().to_owned();
        match answer.status.as_u16() {
            200 if text.starts_with("receiver") => Ok(text),
            401 => Err(format!("{text}. Give a token of `admin_auth` with --token-file")),
            503 if text.contains("TLS") => Err(format!("{text} in --admin, or give --ca-file")),
            400 | 403 | 409 => Err(text),
            _ => {
                Err(format!("{address} is not the admin server of a gpupipe: {}", answer.summary()))
            }
        }
    }

    async fn take(&self, Length { length: Period(length) }: Length) -> Result<(), Failure> {
        let done = self
            .send_command(self.verb, &format!("for={}ms", length.as_millis()))
            .await
            .map_err(failed)?;
        let resource = self.resource;
        let length = humantime::format_duration(length);
        writeln!(
            std::io::stdout(),
            "{done}\nThis ends in {length}, or with `gpupipe {resource} resume`."
        )
        .ok();
        Ok(())
    }

    async fn resume(&self) -> Result<(), Failure> {
        let done = self.send_command("resume", "").await.map_err(failed)?;
        writeln!(std::io::stdout(), "{done}").ok();
        Ok(())
    }

    async fn exec(&self, Program { words }: Program) -> Result<(), Failure> {
        let holder = format!("holder=exec-{:016x}", fastrand::u64(..));
        let lease = format!("{holder}&for={}s", EXEC_LEASE.as_secs());
        self.send_command(self.verb, &lease).await.map_err(failed)?;
        let renew = async {
            loop {
                tokio::time::sleep(EXEC_LEASE / 3).await;
                // A failed renewal is only logged: the running gpupipe may be restarting, and the
                // next renewal takes the lease again.
                if let Err(cause) = self.send_command(self.verb, &lease).await {
                    tracing::warn!("{cause}");
                }
            }
        };
        let outcome = tokio::select! {
            outcome = run(&words) => outcome,
            never = renew => never,
        };
        if let Err(cause) = self.send_command("resume", &holder).await {
            tracing::warn!("{cause}");
        }
        outcome
    }
}

/// Runs the command of `exec`. If the command fails, the error has its exit status, as in a shell.
async fn run(words: &[OsString]) -> Result<(), Failure> {
    let [program, arguments @ ..] = words else { return Ok(()) };
    let listen = |kind| signal(kind).map_err(failed);
    // Ctrl-C is ignored here: the terminal sends it to the command too, and the lease must last until
    // the command has ended.
    let _interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let child = tokio::process::Command::new(program).args(arguments).spawn();
    let mut child =
        child.map_err(|error| failed(format!("cannot run {}: {error}", program.display())))?;
    let status = loop {
        tokio::select! {
            status = child.wait() => break status.map_err(failed)?,
            _ = terminate.recv() => {
                let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
                if let Some(pid) = pid {
                    kill_process(pid, Signal::TERM).ok();
                }
            }
        }
    };
    match status.code().or(status.signal().map(|signal| 128 + signal)) {
        Some(0) => Ok(()),
        code => Err(Failure::Status(code.and_then(|code| code.try_into().ok()).unwrap_or(1))),
    }
}
