//! The `weirline` binary.

fn main() -> std::process::ExitCode {
    weirline_cli::main()
}
