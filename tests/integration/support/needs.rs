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
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let lack = format!("{test} needs {}: {advice}, or set {variable}", path.display());
    assert!(std::env::var_os("CI").is_none_or(|ci| ci.is_empty()), "{lack}");
    // Not `eprintln!`, which the test harness would swallow.
    std::io::stderr().write_all(format!("\n*** SKIPPED: {lack}\n").as_bytes()).unwrap();
    None
}

pub(crate) fn program(name: &str) -> Option<PathBuf> {
    locate("GPUPIPE_PEERS", "target/peers/bin", name, "run scripts/test")
}

pub(crate) fn data(name: &str) -> Option<PathBuf> {
    locate("GPUPIPE_TEST_DATA", "../shared", name, "see docs/development.md")
}
