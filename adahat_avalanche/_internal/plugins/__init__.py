"""Avalanche callbacks. The strategies are assembled from these."""
