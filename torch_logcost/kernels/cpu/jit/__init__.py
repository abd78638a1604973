"""What the CPU kernels are written in: a SIMD type for numba, and a launcher."""
