"""AdaHAT and the HAT family as drop-in Avalanche strategies."""
