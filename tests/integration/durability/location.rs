//! Tests of where `state_dir` is by default, and of who may read it.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::*;
use crate::support::assert_contains;
use crate::support::backend::Backend;
use crate::support::process::{GPUPIPE, Process, SERVICE, STATE_HOME};

const VARIABLES: [&str; 3] = ["STATE_DIRECTORY", "XDG_STATE_HOME", "HOME"];
const PAGE: &str = "[exporters.out]\ntype = 'prometheus'\nlisten = '127.0.0.1:0'";

/// Starts gpupipe with `config` in `file`. Of the [`VARIABLES`], only `variable` is set.
fn start(file: &Path, config: &str, (variable, value): (&str, &Path)) -> Process {
    std::fs::write(file, format!("{SERVICE}{config}")).unwrap();
    let mut command = Command::new(GPUPIPE);
    command.args(["run", "-c"]).arg(file);
    for name in VARIABLES {
        command.env_remove(name);
    }
    Process::start(command.env(variable, value), &[])
}

#[test]
fn the_default_folder_keeps_the_queue_across_a_kill_and_an_edit_of_the_config() {
    let prefixes = ["", "gpupipe/gateway-", ".local/state/gpupipe/gateway-"];
    for (variable, prefix) in VARIABLES.into_iter().zip(prefixes) {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("gateway.toml");
        let base = folder.path().join("base");
        let run = |exporter: &str| {
            Gpupipe::once_ready(start(&file, &relay(REMOTE_WRITE_IN, exporter), (variable, &base)))
        };
        let gpupipe = run(&unreachable_exporter());
        send(&gpupipe, 1..4, 2);
        let state = PathBuf::from(gpupipe.process.logged("keeping state in "));
        let below_base = state.strip_prefix(&base).unwrap().to_str().unwrap();
        assert!(below_base.starts_with(prefix) && state.join("queues/out").is_dir(), "{state:?}");
        stop(gpupipe, "KILL");

        let backend = Backend::start();
        run(&backend.remote_write()).assert_drained();
        assert_series(&backend.samples(), 2, 1..4);
    }
}

#[test]
fn a_folder_that_cannot_be_used_stops_only_a_config_that_needs_it() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("gateway.toml");
    let queued = relay(REMOTE_WRITE_IN, &unreachable_exporter());
    let assert_refused = |mut process: Process| {
        assert_eq!(process.exit_code(), Some(1));
        assert_contains(&process.log(), &["Set `state_dir`", "`state_dir = false`"]);
    };
    // No folder can be made in the config file, and the last variable names none.
    for name in VARIABLES.into_iter().chain(["UNRELATED"]) {
        assert_refused(start(&file, &queued, (name, &file)));
        for config in [format!("state_dir = false\n{queued}"), relay(REMOTE_WRITE_IN, PAGE)] {
            send(&Gpupipe::once_ready(start(&file, &config, (name, &file))), 1..2, 1);
        }
    }
    assert_refused(Gpupipe::start(&format!("state_dir = 'config.toml'\n{queued}"), &[]));
}

#[test]
fn the_default_folder_is_made_once_there_is_something_to_keep() {
    let gpupipe = Gpupipe::run(&relay(REMOTE_WRITE_IN, PAGE));
    send(&gpupipe, 1..2, 1);
    assert!(!gpupipe.process.path(STATE_HOME).exists());

    assert!(gpupipe.reload(&relay(REMOTE_WRITE_IN, &unreachable_exporter())));
    send(&gpupipe, 2..4, 2);
    let state = StateDir::new();
    let used = PathBuf::from(gpupipe.process.logged("keeping state in "));
    copy_files(&used.join("queues/out"), &state.queue());
    let backend = Backend::start();
    state.run(&backend.remote_write()).assert_drained();
    assert_series(&backend.samples(), 2, 2..4);
}

/// Asserts that `path` and all below it are their owner's alone. Returns the number of files.
fn assert_private(path: &Path) -> usize {
    let mode = path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{mode:o} {path:?}");
    if path.is_dir() { entries(path).iter().map(|entry| assert_private(entry)).sum() } else { 1 }
}

#[test]
fn only_the_owner_can_read_the_state_whatever_the_umask() {
    // The folder is new, or is one that an installer has left open to all.
    for setup in ["umask 0", "umask 0; mkdir -p state/queues"] {
        let config = format!(
            "{SERVICE}state_dir = 'state'\n{}processors = ['delta_to_cumulative']\n\
             [processors.delta_to_cumulative]",
            relay(REMOTE_WRITE_IN, &unreachable_exporter())
        );
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{setup}; exec \"$0\" run -c config.toml"), GPUPIPE]);
        let gpupipe =
            Gpupipe::once_ready(Process::start(&mut command, &[("config.toml", &config)]));
        send(&gpupipe, 1..2, 1);
        // There are at least the lock, the snapshot, and a segment each of the log and the queue.
        assert!(assert_private(&gpupipe.process.path("state")) >= 4);
    }
}
