//! The `weirline` binary.

// It replaces malloc too: librdkafka allocates for each record on one thread and frees on another.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    weirline_cli::main()
}
