"""Run a language model so that its output always fits a JSON schema, regex or grammar."""
