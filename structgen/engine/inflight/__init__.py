"""The requests in flight: the core's tokens in, replies out."""
