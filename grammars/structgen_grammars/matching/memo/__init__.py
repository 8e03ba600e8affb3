"""Masks and forced tokens remembered across the outputs of one schema, as an extraction job has thousands of."""
