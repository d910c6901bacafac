//! Runs child processes, gpupipe among them. Each has a temporary folder, and is killed when
//! dropped.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::JoinHandle;

use rustix::fs::{Mode, OFlags};
use rustix::pty;
use tempfile::TempDir;

use super::sample::{Samples, parse_page};
use super::{eventually, get};

pub(crate) const GPUPIPE: &str = env!("CARGO_BIN_EXE_gpupipe");

pub(crate) const SERVICE: &str = "[service]\nadmin = '127.0.0.1:0'\n";

/// The `XDG_STATE_HOME` of a process, inside its folder.
pub(crate) const STATE_HOME: &str = "state-home";

pub(crate) struct Process {
    child: Child,
    folder: TempDir,
}

impl Process {
    /// Starts `command` in a new folder that holds `files`. gpupipe's default `state_dir` is under
    /// that folder too, unless `command` sets the variables that name it.
    pub(crate) fn start(command: &mut Command, files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let output = |name| File::create(folder.path().join(name)).unwrap();
        let defaults =
            [("XDG_STATE_HOME", folder.path().join(STATE_HOME)), ("STATE_DIRECTORY", "".into())];
        for (name, value) in defaults {
            if command.get_envs().all(|(set, _)| set != name) {
                command.env(name, value);
            }
        }
        command.current_dir(&folder).stdin(Stdio::null());
        let child = command.stdout(output("stdout")).stderr(output("stderr")).spawn().unwrap();
        Self { child, folder }
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.path(name)).unwrap_or_default()).into()
    }

    pub(crate) fn log(&self) -> String {
        self.read("stderr")
    }

    /// Waits for `prefix` to appear in the log, and returns the text after it, up to the next space
    /// or newline.
    #[track_caller]
    pub(crate) fn logged(&self, prefix: &str) -> String {
        eventually(|| {
            let log = self.log();
            let rest = log.split_once(prefix).and_then(|(_, rest)| rest.split_once([' ', '\n']));
            rest.map(|(word, _)| word.to_owned()).ok_or_else(|| format!("no {prefix:?} in the log"))
        })
    }

    /// Atomically replaces a file in the process's folder.
    pub(crate) fn write(&self, name: &str, text: &str) {
        std::fs::write(self.path("temporary"), text).unwrap();
        std::fs::rename(self.path("temporary"), self.path(name)).unwrap();
    }

    /// The names of the process's threads.
    pub(crate) fn threads(&self) -> Vec<String> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap().flatten();
        tasks.flat_map(|task| std::fs::read_to_string(task.path().join("comm"))).collect()
    }

    /// The process's peak resident memory, in MiB. Mapped files are left out, because a debug
    /// build's code is large.
    pub(crate) fn peak_memory(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let read = |key| -> u64 {
            status.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
        };
        (read("VmHWM:") - read("RssFile:")) >> 10
    }

    pub(crate) fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    }

    /// Waits for the process to exit, and returns its exit code.
    #[track_caller]
    pub(crate) fn exit_code(&mut self) -> Option<i32> {
        eventually(|| self.child.try_wait().unwrap().ok_or("it is still running")).code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
        if std::thread::panicking() {
            eprintln!("--- the log of process {}\n{}", self.child.id(), self.log());
        }
    }
}

/// A running `gpupipe run`.
pub(crate) struct Gpupipe {
    pub process: Process,
    pub admin: String,
}

impl Gpupipe {
    /// Starts gpupipe and waits until it is ready. `config` is appended to a `[service]` table, so
    /// it may begin with more keys of that table.
    pub(crate) fn run(config: &str) -> Self {
        Self::run_with(config, &[])
    }

    pub(crate) fn run_with(config: &str, files: &[(&str, &str)]) -> Self {
        Self::once_ready(Self::start(config, files))
    }

    /// Waits until a gpupipe process has started its admin server.
    pub(crate) fn once_ready(process: Process) -> Self {
        Self { admin: process.logged("admin server on "), process }
    }

    /// Starts gpupipe without waiting for it to be ready.
    pub(crate) fn start(config: &str, files: &[(&str, &str)]) -> Process {
        let config = format!("{SERVICE}{config}");
        let mut command = Command::new(GPUPIPE);
        command.args(["run", "-c", "config.toml"]).env("GPU_SCENARIO", super::nvidia::FILE);
        Process::start(&mut command, &[files, &[("config.toml", &config)]].concat())
    }

    pub(crate) fn remote_write_url(&self) -> String {
        self.process.logged("remote write on ")
    }

    pub(crate) fn otlp_http_url(&self) -> String {
        format!("http://{}/v1/metrics", self.process.logged("OTLP/http on "))
    }

    pub(crate) fn otlp_grpc_url(&self) -> String {
        format!("http://{}", self.process.logged("OTLP/grpc on "))
    }

    /// Fetches the page of the `prometheus` exporter.
    pub(crate) fn page(&self) -> String {
        get(&self.process.logged("serving ")).1
    }

    /// The sum of gpupipe's self-metrics that match `selector`; see [`Samples::select`].
    pub(crate) fn self_metric(&self, selector: &str) -> f64 {
        parse_page(&get(&format!("{}/metrics", self.admin)).1).sum(selector)
    }

    /// Waits until every point that gpupipe took in is counted as sent or dropped, and nothing is
    /// queued. Holds only for a config in which each point goes to one exporter.
    #[track_caller]
    pub(crate) fn assert_drained(&self) {
        self.assert_points_add_up(Some(0.0));
    }

    /// Waits until every point that gpupipe took in is counted as sent, dropped or queued.
    /// `expected` is the number of queued points to require, or `None` for any number.
    #[track_caller]
    pub(crate) fn assert_points_add_up(&self, expected: Option<f64>) {
        eventually(|| {
            let metrics: Samples = parse_page(&get(&format!("{}/metrics", self.admin)).1);
            let points = |outcome| metrics.sum(&format!("gpupipe_points_{outcome}_total"));
            let taken = points("received") + points("produced") + points("recovered");
            let queued = metrics.sum("gpupipe_queue_points");
            let adds_up = taken == points("sent") + points("dropped") + queued
                && expected.is_none_or(|expected| expected == queued);
            if taken > 0.0 && adds_up { Ok(()) } else { Err(metrics) }
        });
    }

    /// Replaces the config, sends SIGHUP, and waits for the reload. Returns whether the new config
    /// was applied.
    pub(crate) fn reload(&self, config: &str) -> bool {
        let count = || {
            ["applied", "refused"].map(|result| {
                self.self_metric(&format!("gpupipe_config_reloads_total result={result}"))
            })
        };
        let before = count();
        self.process.write("config.toml", &format!("{SERVICE}{config}"));
        self.process.signal("HUP");
        let after = eventually(|| {
            let now = count();
            if now == before { Err("no reload") } else { Ok(now) }
        });
        after[0] > before[0]
    }
}

/// Opens a pseudo-terminal. The returned thread finishes when the terminal is closed, and yields
/// all that was written to the terminal.
pub(crate) fn terminal() -> (File, JoinHandle<String>) {
    let screen =
        pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC)
            .unwrap();
    pty::unlockpt(&screen).unwrap();
    let path = pty::ptsname(&screen, Vec::new()).unwrap();
    let terminal =
        rustix::fs::open(path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    let shown = std::thread::spawn(|| {
        let mut bytes = Vec::new();
        // Ignore the error, since reading from a terminal fails once the terminal is closed.
        File::from(screen).read_to_end(&mut bytes).ok();
        String::from_utf8_lossy(&bytes).into()
    });
    (terminal.unwrap().into(), shown)
}
