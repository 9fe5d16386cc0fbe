"""Making runs: one at a time, or as a sweep over methods, seeds and settings."""
