"""From hidden states and masks to drawn tokens."""
