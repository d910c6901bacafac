//! Tests the tarball and Debian package from `scripts/package`, unpacked outside the repository.

use std::path::Path;
use std::process::Command;

use crate::support::process::{GPUPIPE, Gpupipe, Process};
use crate::support::sample::parse_page;
use crate::support::{assert_contains, becomes, eventually, get, in_repository, needs, nvidia};

#[track_caller]
fn output(command: &mut Command) -> String {
    let ran = command.output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    String::from_utf8(ran.stdout).unwrap()
}

fn runs_the_demo_and_an_agent(binary: &Path, config: &Path) {
    let arguments = "demo --nodes 1 --admin 127.0.0.1:0 --listen 127.0.0.1:0".split(' ');
    let demo = Gpupipe::once_ready(Process::start(Command::new(binary).args(arguments), &[]));
    assert_eq!(get(&format!("{}/page/main.js", demo.admin)).0, 200);
    becomes(|| parse_page(&demo.page()).sum("gpu_up"), 8.0);

    let mut command = Command::new(binary);
    let driver = nvidia::installed_as(&["libnvidia-ml.so.1"]);
    command.args(["run", "-c"]).arg(config).env("LD_LIBRARY_PATH", driver.path());
    command.envs(["GPUPIPE_ADMIN", "GPUPIPE_LISTEN"].map(|name| (name, "127.0.0.1:0")));
    let scenario = nvidia::node([nvidia::h100(0), nvidia::h100(1)]);
    let agent =
        Process::start(command.env("GPU_SCENARIO", nvidia::FILE), &[(nvidia::FILE, &scenario)]);
    let agent = Gpupipe::once_ready(agent);
    becomes(|| parse_page(&agent.page()).sum("gpu_up"), 2.0);
    let fleet = || get(&format!("{}/api/v1/fleet", agent.admin)).1;
    eventually(|| {
        let json = fleet();
        if json.matches("\"uuid\"").count() == 2 { Ok(()) } else { Err(json) }
    });
}

#[test]
fn both_packages_run_where_they_are_unpacked() {
    let Some(_) = needs::installed("dpkg-shlibdeps", "dpkg-dev") else { return };
    let folder = tempfile::tempdir().unwrap();
    let made =
        output(Command::new(in_repository("scripts/package")).arg(GPUPIPE).arg(folder.path()));
    let (tarball, deb) = made.trim().split_once('\n').unwrap();
    let root = folder.path();

    output(Command::new("tar").args(["--strip-components=1", "-xf", tarball]).current_dir(root));
    runs_the_demo_and_an_agent(
        &root.join("bin/gpupipe"),
        &root.join("share/gpupipe/configs/node.toml"),
    );

    assert_contains(&output(Command::new("dpkg-deb").args(["-f", deb, "Depends"])), &["libc6 (>="]);
    output(Command::new("dpkg-deb").args(["-x", deb]).arg(root));
    assert!(root.join("usr/lib/systemd/system/gpupipe.service").exists());
    runs_the_demo_and_an_agent(
        &root.join("usr/bin/gpupipe"),
        &root.join("etc/gpupipe/gpupipe.toml"),
    );
}
