"""A file as the text that a person sees in it. The converters run in child processes."""
