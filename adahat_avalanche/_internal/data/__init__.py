"""Whole batches from Avalanche's data sets. The only place that reads their private attributes."""

from adahat_avalanche._internal.data.labels import distinct
from adahat_avalanche._internal.data.loader import FastLoader, accelerate, batches, fetched_in_batches
from adahat_avalanche._internal.data.tables import NOTHING_KEPT, Caps

__all__ = ["NOTHING_KEPT", "Caps", "FastLoader", "accelerate", "batches", "distinct", "fetched_in_batches"]
