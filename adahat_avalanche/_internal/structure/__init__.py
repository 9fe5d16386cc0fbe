"""What a network is made of, and how to run it on other tensors. Nothing here knows of tasks."""
