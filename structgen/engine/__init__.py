"""The generation engine: a front end that speaks text and a core that speaks tokens."""
