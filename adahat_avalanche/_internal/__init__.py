"""The implementation. Its modules may change in any release: import from `adahat_avalanche`."""
