"""What a GPU bundle runs. scripts/benchmarks/gpu_bundle builds one."""
