"""What `pgsonde serve` does with each update: metrics, and triggers for the flight recorder."""
