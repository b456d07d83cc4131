"""A profile as folded stacks, as speedscope JSON and as an SVG."""
