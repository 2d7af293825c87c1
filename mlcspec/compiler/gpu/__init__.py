"""Row-invariant GPU kernels: one set, printed as OpenCL C, WGSL or CUDA."""
