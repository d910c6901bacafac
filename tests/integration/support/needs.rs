//! Programs and data from outside the repository. A test that lacks one says so and ends; when `CI`
//! is set, it fails.

use std::io::Write;
use std::path::{Path, PathBuf};

fn locate(variable: &str, default: &str, name: &str, advice: &str) -> Option<PathBuf> {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join(default);
    let path = std::env::var_os(variable).map_or_else(default, PathBuf::from).join(name);
    if path.exists() {
        return Some(path);
    }
    skip(&format!("{}: {advice}, or set {variable}", path.display()));
    None
}

pub(crate) fn skip(need: &str) {
    let lack = format!("{} needs {need}", std::thread::current().name().unwrap_or_default());
    assert!(std::env::var_os("CI").is_none_or(|ci| ci.is_empty()), "{lack}");
    // Not `eprintln!`, which the test harness would swallow.
    std::io::stderr().write_all(format!("\n*** SKIPPED: {lack}\n").as_bytes()).unwrap();
}

/// For a test of what happens when a kernel module is not there.
pub(crate) fn no_module(name: &str) -> Option<()> {
    let is_loaded = Path::new("/sys/module").join(name).exists();
    if is_loaded {
        skip(&format!("a machine without the {name} driver"));
    }
    (!is_loaded).then_some(())
}

pub(crate) fn program(name: &str) -> Option<PathBuf> {
    locate("GPUPIPE_PEERS", "target/peers/bin", name, "run scripts/test")
}

/// `examples/custom.rs`, which `cargo test` builds unless it is given `--test`.
pub(crate) fn example() -> Option<PathBuf> {
    let path = Path::new(super::process::GPUPIPE).with_file_name("examples/custom");
    if !path.exists() {
        skip("the example: run `cargo build --examples`");
    }
    path.exists().then_some(path)
}

/// A program of the system, from this Debian package.
pub(crate) fn installed(name: &str, package: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&folders).map(|own| own.join(name)).find(|own| own.exists());
    if found.is_none() {
        skip(&format!("{name}: install {package}"));
    }
    found
}

/// The folder of `tests/kube-lab`'s programs and cluster.
pub(crate) fn kube_lab() -> Option<PathBuf> {
    if !rustix::process::geteuid().is_root() || !Path::new("/sys/fs/cgroup/memory").is_dir() {
        skip("root, and cgroups of version 1 or hybrid");
        return None;
    }
    let installed =
        locate("KUBE_LAB_HOME", "target/kube-lab", "lab-programs/complete", "run scripts/test")?;
    installed.ancestors().nth(2).map(Path::to_owned)
}

pub(crate) fn data(name: &str) -> Option<PathBuf> {
    locate("GPUPIPE_TEST_DATA", "../shared", name, "see docs/development.md")
}
