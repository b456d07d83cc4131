"""The findings that come from statements' calls, latency and errors."""
