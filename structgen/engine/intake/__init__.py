"""From a request's body to prompts that are tokenized and checked against the loaded model."""
