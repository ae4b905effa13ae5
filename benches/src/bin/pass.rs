//! One timed pass, with the system allocator.

fn main() -> anyhow::Result<()> {
    weirline_bench::pass::main()
}
