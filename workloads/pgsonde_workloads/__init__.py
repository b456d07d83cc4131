"""Throwaway clusters, named scenarios and paired benchmarks."""
