"""The infrastructure for passes over the rows.

- `blocks` defines the unit of work, and `reducers` the partial results that blocks produce.
- `quantiles` computes exact order statistics in bounded memory.
- `threads` and `thread_limit` run tasks in parallel; `jit` and `simd` compile kernels.
- `progress` and `progress_bar` display the progress of long jobs.
- `serialization`, `fork_guard` and `forkserver` support worker processes.
"""
