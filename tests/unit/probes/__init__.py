"""Query text, unwinding rules and struct layouts."""
