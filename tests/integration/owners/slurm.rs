//! Tests the `hpc_jobs` receiver's job files, and the Slurm prolog and epilog that write them.
//! Slurm itself is not run.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::{ALLOCATION, KEYS, scenario, sevenths};
use crate::support::agent::Agent;
use crate::support::assert_contains;
use crate::support::nvidia::nvml;

const NVIDIA_SMI: &str = "#!/bin/sh
echo 'GPU 0: H100 (UUID: GPU-0)
GPU 1: H100 (UUID: GPU-1)
GPU 2: H100 (UUID: GPU-2)
  MIG 3g.40gb     Device  0: (UUID: MIG-2-3g.40gb)
  MIG 1g.10gb     Device  1: (UUID: MIG-9-1g.10gb)'";

fn agent(directory: &Path) -> Agent {
    let keys = format!(
        "type = 'hpc_jobs'\ninterval = '100ms'\nhold = '0s'\ndirectory = '{}'",
        directory.display()
    );
    Agent::start(&[&nvml(), &keys], &scenario())
}

#[test]
fn each_job_gets_its_own_device_from_the_prolog() {
    let (tools, jobs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    std::fs::write(tools.path().join("nvidia-smi"), NVIDIA_SMI).unwrap();
    std::fs::set_permissions(tools.path().join("nvidia-smi"), PermissionsExt::from_mode(0o755))
        .unwrap();
    let run = |script: &str, variables: &str| {
        let mut command =
            Command::new(format!("{}/deploy/slurm/{script}", env!("CARGO_MANIFEST_DIR")));
        command.env_clear().env("PATH", tools.path()).env("GPUPIPE_JOBS", jobs.path());
        let output = command
            .envs(variables.split(' ').filter_map(|word| word.split_once('=')))
            .output()
            .unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    };
    let agent = agent(jobs.path());
    run("prolog", "SLURM_JOB_ID=1 SLURM_JOB_GPUS=0,1 SLURM_JOB_ACCOUNT=physics SLURM_JOB_USER=u1");
    run("prolog", "SLURM_JOB_ID=11 SLURM_JOB_GPUS=1 CUDA_VISIBLE_DEVICES=0");
    run("prolog", "SLURM_JOB_ID=2 SLURM_JOB_GPUS=3");
    run("prolog", "SLURM_JOB_ID=3 SLURM_JOB_GPUS=2 CUDA_VISIBLE_DEVICES=MIG-2-3g.40gb");
    run("prolog", "SLURM_JOB_ID=4");
    let slices = [format!("2 2 3 mig {}", sevenths(3)), format!("2 9 2 mig {}", sevenths(1))];
    agent.shows(
        ALLOCATION,
        KEYS,
        &["0 1 exclusive 1", "1 1 time_sliced 0.5", "1 11 time_sliced 0.5", &slices[0], &slices[1]],
    );
    agent.shows(&format!("{ALLOCATION} gpu=0"), "account user", &["physics u1 1"]);
    for job in ["1", "2", "4"] {
        run("epilog", &format!("SLURM_JOB_ID={job}"));
    }
    agent.shows(ALLOCATION, KEYS, &["1 11 exclusive 1", &slices[0]]);

    let with_one_lost = "#!/bin/sh\necho 'Unable to determine the device handle\nGPU 1: H100 (UUID: GPU-1)'\nexit 15";
    std::fs::write(tools.path().join("nvidia-smi"), with_one_lost).unwrap();
    run("prolog", "SLURM_JOB_ID=6 SLURM_JOB_GPUS=1");
    agent.shows(&format!("{ALLOCATION} hpc_job=6"), KEYS, &["1 6 time_sliced 0.5"]);
    run("prolog", "SLURM_JOB_ID=5 SLURM_JOB_GPUS=0");
    agent.shows(&format!("{ALLOCATION} gpu=0"), KEYS, &["0 unknown 1"]);
}

#[test]
fn dcgm_exporters_files_are_read_however_they_were_saved() {
    let parent = tempfile::tempdir().unwrap();
    let jobs = parent.path().join("jobs");
    let agent = agent(&jobs);
    agent.shows(&format!("{ALLOCATION} gpu=0"), KEYS, &["0 unknown 1"]);
    assert_contains(&agent.gpupipe.process.log(), &["Create it"]);

    std::fs::create_dir_all(jobs.join("1")).unwrap();
    for (name, text) in [
        ("0", "\u{feff}7\r\n\r\n 7 \r\n8"),
        ("2.9", "job 9\n"),
        ("2.2", ""),
        ("5", "10\n"),
        ("0.bak", "x"),
        ("README", "y"),
    ] {
        std::fs::write(jobs.join(name), text).unwrap();
    }
    agent.shows(
        ALLOCATION,
        KEYS,
        &["0 7 time_sliced 0.5", "0 8 time_sliced 0.5", &format!("2 9 job 9 mig {}", sevenths(1))],
    );
    agent.shows("gpu_allocation_unresolved", "hpc_job device_id", &["10 5 1"]);
}
