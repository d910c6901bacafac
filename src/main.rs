//! gpupipe with its own components.

fn main() -> std::process::ExitCode {
    gpupipe::Program::new().run()
}
