"""Slots, KV pages and the plan of each step. No tensors."""
