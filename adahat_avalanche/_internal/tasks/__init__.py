"""The tasks of a model: those that are finished, the one in training, and the transaction between them."""
