"""The bodies and replies of the native routes, and the checks that need no model."""
