"""The final check of finished outputs, under a budget."""
