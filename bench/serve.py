"""What `pgsonde serve` takes: on an idle server, and over a soak with connection churn."""
