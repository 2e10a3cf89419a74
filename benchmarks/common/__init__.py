"""What the benchmarks share: workloads, peers, processes, measurements and reports."""
