//! Runs each workload for Weirline, its peers and the bare client, and holds them to the targets.

fn main() -> anyhow::Result<()> {
    weirline_bench::compare::main()
}
