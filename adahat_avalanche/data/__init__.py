"""Whole batches from Avalanche's data sets. The only place that reads their private attributes."""

from adahat_avalanche.data.labels import distinct
from adahat_avalanche.data.loader import FastLoader, accelerate, batches, fetched_in_batches

__all__ = ["FastLoader", "accelerate", "batches", "distinct", "fetched_in_batches"]
