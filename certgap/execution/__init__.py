"""Running a network fast: rewrites, chunks and screening, with what is particular to a CPU or to CUDA below."""
