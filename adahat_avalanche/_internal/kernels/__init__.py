"""Quicker ways to do the same arithmetic. Each transforms a replica that is ready to run."""
