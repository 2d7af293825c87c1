"""Row-invariant CPU kernels."""
