//! One timed pass, with the allocator that the manual recommends.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> anyhow::Result<()> {
    weirline_bench::pass::main()
}
