//! The `gpupipe` binary, with only the built-in components.

fn main() -> std::process::ExitCode {
    gpupipe::Program::new().run()
}
