"""Tell which task an input belongs to, from statistics that are stored with each task."""
