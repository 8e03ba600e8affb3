"""The engine's core: it owns the device and turns samples into tokens."""
