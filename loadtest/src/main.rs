//! The `weirline-loadtest` binary.

fn main() -> std::process::ExitCode {
    weirline_loadtest::main()
}
