"""Named workloads. To add one, add a module with a SCENARIOS list."""
