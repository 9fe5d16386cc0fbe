"""What keeps an optimizer off the weights that other tasks claim: rules, and their way into its step."""
