"""The engine's core: it owns the device and turns jobs into tokens."""
