"""The benchmarks behind docs/benchmarks.md. Run them with `make bench`."""
