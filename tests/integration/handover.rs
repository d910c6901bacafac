//! Tests the commands `gpupipe profiling` and `gpupipe driver` against a running agent.

use std::process::Command;

use crate::support::agent::Agent;
use crate::support::backend::{OTLP_IN, relay};
use crate::support::nvidia::{a100, dcgm, h100, node, node_with, nvml};
use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::{assert_contains, becomes, eventually, free_address, get, post};

/// Starts a gpupipe command that talks to the admin server at `admin`.
fn start_command(admin: &str, words: &[&str]) -> Process {
    let admin = admin.trim_start_matches("http://");
    Process::start(Command::new(GPUPIPE).args(words).env("GPUPIPE_ADMIN", admin), &[])
}

/// Runs a gpupipe command against `agent`, asserts that it succeeds, and returns its output.
#[track_caller]
pub(crate) fn run_command(agent: &Agent, words: &str) -> String {
    let mut process = start_command(&agent.gpupipe.admin, &words.split(' ').collect::<Vec<_>>());
    assert_eq!(process.exit_code(), Some(0));
    process.read("stdout")
}

/// Starts an agent with an A100 that DCGM profiles, and an H100 that NVML profiles by its GPU
/// performance monitoring (GPM) calls.
fn profiled() -> Agent {
    let agent = Agent::start(&[&nvml(), &(dcgm() + "host = 'engine'")], &node([a100(0), h100(1)]));
    agent.shows("gpu_profiling_up", "gpu reason", RUNNING);
    agent
}

const RUNNING: &[&str] = &["0 1", "1 1"];
/// The expected `gpu_profiling_up` series while profiling is paused. GPU 1 stays up, because it is
/// profiled by NVML's GPU performance monitoring (GPM), which needs no pause.
const PAUSED: &[&str] = &["0 paused 0", "1 1"];

#[test]
fn a_pause_ends_with_resume_or_by_itself_or_with_the_agent() {
    let mut agent = profiled();
    assert_contains(&run_command(&agent, "profiling pause"), &["`dcgm`: paused", "ends in 10m"]);
    assert_contains(&agent.gpupipe.process.log(), &["dcgmProfPause"]);
    agent.shows("gpu_profiling_up", "gpu reason", PAUSED);
    agent.shows("gpu_sm_active_ratio", "gpu", &["1 0.82"]);
    agent.wait_for_more_points("gpu_power_watts gpu=0", 2);
    run_command(&agent, "profiling resume");
    agent.shows("gpu_sm_active_ratio", "gpu", &["0 0.82", "1 0.82"]);

    run_command(&agent, "profiling pause --for 1s");
    becomes(|| agent.gpupipe.process.log().matches("dcgmProfResume").count(), 2);
    agent.shows("gpu_profiling_up", "gpu reason", RUNNING);

    run_command(&agent, "profiling pause");
    agent.gpupipe.process.signal("TERM");
    assert_eq!(agent.gpupipe.process.exit_code(), Some(0));
    assert_eq!(agent.gpupipe.process.log().matches("dcgmProfResume").count(), 3);
}

#[test]
fn a_pause_that_ends_while_the_host_engine_is_away_is_undone_when_it_is_back() {
    let agent = profiled();
    run_command(&agent, "profiling pause");
    agent.change(&node_with("dcgm.down = true", [a100(0), h100(1)]));
    agent.shows("gpu_profiling_up", "gpu reason", &["0 failed 0", "1 1"]);
    run_command(&agent, "profiling pause --for 1ms");
    agent.change(&node([a100(0), h100(1)]));
    agent.shows("gpu_profiling_up", "gpu reason", RUNNING);
}

#[test]
fn exec_pauses_before_its_command_and_gives_its_status() {
    let agent = profiled();
    let script =
        format!("grep -c dcgmProf {}; exit 7", agent.gpupipe.process.path("stderr").display());
    let mut exec =
        start_command(&agent.gpupipe.admin, &["profiling", "exec", "--", "sh", "-c", &script]);
    assert_eq!((exec.exit_code(), &*exec.read("stdout")), (Some(7), "1\n"));
    assert_contains(&agent.gpupipe.process.log(), &["dcgmProfResume"]);

    // A pause that another client requested stays in force when `exec` ends.
    run_command(&agent, "profiling pause");
    run_command(&agent, "profiling exec -- true");
    agent.shows("gpu_profiling_up", "gpu reason", PAUSED);
    assert_eq!(agent.gpupipe.process.log().matches("dcgmProfResume").count(), 1);
}

#[test]
fn a_killed_exec_cannot_leave_the_node_blind() {
    let agent = profiled();
    // The script ends when the test deletes its working folder, so no process is left behind.
    let script = "touch running; while [ -e running ]; do sleep 0.1; done";
    for signal in ["TERM", "KILL"] {
        let mut exec =
            start_command(&agent.gpupipe.admin, &["profiling", "exec", "--", "sh", "-c", script]);
        eventually(|| exec.path("running").metadata());
        agent.shows("gpu_profiling_up", "gpu reason", PAUSED);
        exec.signal(signal);
        assert_eq!(exec.exit_code(), (signal == "TERM").then_some(143));
        agent.shows("gpu_profiling_up", "gpu reason", RUNNING);
    }
}

#[test]
fn the_driver_is_let_go_whole_and_taken_again() {
    let agent = Agent::start(&[&nvml(), &dcgm()], &node([a100(0), h100(1)]));
    agent.shows("gpu_sm_active_ratio", "gpu", &["0 0.82", "1 0.82"]);
    run_command(&agent, "driver release");
    let closed =
        ["nvmlShutdown leaving 0 users and 0 objects", "dcgmStopEmbedded leaving 0 objects"];
    assert_contains(&agent.gpupipe.process.log(), &closed);
    agent.shows("gpu_source_up", "source reason", &["dcgm released 0", "nvml released 0"]);
    agent.shows("gpu_up", "", &[]);
    agent.shows("gpu_power_watts", "", &[]);

    run_command(&agent, "driver resume");
    agent.shows("gpu_sm_active_ratio", "gpu", &["0 0.82", "1 0.82"]);
    assert_eq!(agent.history("gpu_up gpu=0"), "1 stale 1");
    agent.assert_in_order();
}

#[test]
fn a_driver_that_cannot_be_let_go_is_reported_and_read_again() {
    let agent =
        Agent::start(&[&(nvml() + "timeout = '1s'")], &node([h100(0).with("hang", true), h100(1)]));
    agent.shows("gpu_up", "gpu", &["0 0", "1 1"]);
    let mut exec = start_command(&agent.gpupipe.admin, &["driver", "exec", "--", "touch", "ran"]);
    assert_eq!(exec.exit_code(), Some(1));
    assert_contains(&exec.log(), &["has not returned"]);
    assert!(!exec.path("ran").exists());
    agent.wait_for_more_points("gpu_power_watts gpu=1", 3);
}

#[test]
fn control_requests_that_fail_say_why() {
    let gateway = Gpupipe::run(&relay(OTLP_IN, "[exporters.out]\ntype = 'file'"));
    for (admin, cause) in [(&gateway.admin, "reads no GPU"), (&free_address(), "Is it running?")] {
        let mut pause = start_command(admin, &["profiling", "pause"]);
        assert_eq!(pause.exit_code(), Some(1));
        assert_contains(&pause.log(), &[cause]);
    }
    let url = format!("{}/driver/release?for=1m", gateway.admin);
    let cli_header = ("gpupipe-order", "1");
    assert_eq!(get(&url).0, 405);
    assert_eq!(post(&url, &[], b"").0, 403);
    assert_eq!(post(&url, &[cli_header, ("origin", "http://localhost")], b"").0, 403);
    assert_eq!(post(&url.replace("1m", "ever"), &[cli_header], b"").0, 400);
}
