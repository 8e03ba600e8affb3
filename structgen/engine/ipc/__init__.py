"""The line between the front end and the core."""
