"""What a final accuracy hides. `records`, `figures` and `presentation` need no torch."""
