//! Scenarios for the NVML test library. The readings are made up.

use super::process::Gpupipe;

pub(crate) const FILE: &str = "scenario.toml";

/// The keys of an `nvml` receiver that loads the test library, which Cargo builds beside the tests.
pub(crate) fn receiver() -> String {
    let library = std::env::current_exe().unwrap().with_file_name("libgpupipe_test_nvml.so");
    format!("type = 'nvml'\ninterval = '200ms'\nnode = 'n1'\nlibrary = '{}'", library.display())
}

/// GPU `n` draws 100 + 50n + 0.125 W, is 10n% busy, and is at 40 + n degrees.
pub(crate) fn gpu(n: u64) -> String {
    format!(
        "[[gpus]]\nuuid = 'GPU-{n}'\nname = 'H100'\npci_bus_id = '00000000:1{n}:00.0'\n\
         utilization_percent = {{ gpu = {busy}, memory = 7 }}\n\
         memory_bytes = {{ total = 85520809984, reserved = 481296384, used = {used} }}\n\
         power_milliwatts = {power}\nenergy_millijoules = 5000000000123\n\
         temperature_celsius = 4{n}\nmemory_temperature_celsius = 5{n}\n\
         sm_clock_megahertz = 1980\nmemory_clock_megahertz = 2619\n",
        busy = 10 * n,
        used = n << 33,
        power = 100_125 + 50_000 * n,
    )
}

pub(crate) fn node(gpus: impl IntoIterator<Item = String>) -> String {
    gpus.into_iter().fold("driver_version = '580.105.08'\n".into(), |text: String, gpu| text + &gpu)
}

/// Changes the hardware under a running agent, in one step.
pub(crate) fn change(agent: &Gpupipe, scenario: &str) {
    let draft = agent.process.path("draft");
    std::fs::write(&draft, scenario).unwrap();
    std::fs::rename(draft, agent.process.path(FILE)).unwrap();
}
