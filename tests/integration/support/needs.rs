//! Finds the programs and data that tests need from outside the repository. A test that lacks one
//! is skipped with a message, or fails if `CI` is set.

use std::io::Write;
use std::path::{Path, PathBuf};

/// Finds `name` in the folder that the environment `variable` names, or else in `default`. Skips
/// the test with `advice` if the file is missing.
fn locate(variable: &str, default: &str, name: &str, advice: &str) -> Option<PathBuf> {
    let default = || Path::new(env!("CARGO_MANIFEST_DIR")).join(default);
    let path = std::env::var_os(variable).map_or_else(default, PathBuf::from).join(name);
    if path.exists() {
        return Some(path);
    }
    skip(&format!("{}: {advice}, or set {variable}", path.display()));
    None
}

/// Reports that the current test is skipped for lack of `need`. Panics if `CI` is set.
pub(crate) fn skip(need: &str) {
    let message = format!("{} needs {need}", std::thread::current().name().unwrap_or_default());
    assert!(std::env::var_os("CI").is_none_or(|ci| ci.is_empty()), "{message}");
    // Write to stderr directly, because the test harness captures `eprintln!`.
    std::io::stderr().write_all(format!("\n*** SKIPPED: {message}\n").as_bytes()).unwrap();
}

/// Skips the test if the kernel module `name` is loaded. For tests of a missing driver.
pub(crate) fn no_module(name: &str) -> Option<()> {
    let is_loaded = Path::new("/sys/module").join(name).exists();
    if is_loaded {
        skip(&format!("a machine without the {name} driver"));
        return None;
    }
    Some(())
}

/// The path of a peer program, such as Prometheus, that `scripts/test` installs.
pub(crate) fn program(name: &str) -> Option<PathBuf> {
    locate("GPUPIPE_PEERS", "target/peers/bin", name, "run scripts/test")
}

/// The binary of `examples/custom.rs`, which `cargo test` builds unless it is given `--test`.
pub(crate) fn example() -> Option<PathBuf> {
    let path = Path::new(super::process::GPUPIPE).with_file_name("examples/custom");
    if !path.exists() {
        skip("the example: run `cargo build --examples`");
        return None;
    }
    Some(path)
}

/// Finds a program on `PATH`. `package` is the Debian package to suggest if the program is missing.
pub(crate) fn installed(name: &str, package: &str) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found =
        std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.exists());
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

/// The path of a file or folder in the public test data.
pub(crate) fn data(name: &str) -> Option<PathBuf> {
    locate("GPUPIPE_TEST_DATA", "../shared", name, "see docs/development.md")
}
