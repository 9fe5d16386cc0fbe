"""One finished task as a plain module, without its closed units."""

from adahat_avalanche._internal.export.exporting import export_task

__all__ = ["export_task"]
