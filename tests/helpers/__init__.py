"""What several tests share. The benchmarks use the modules that have type annotations."""
