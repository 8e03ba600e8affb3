"""The forward pass of a plan."""
