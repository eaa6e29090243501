"""Image features, the metrics on them, and the run report."""
