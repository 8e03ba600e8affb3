"""The Responses API, as a translation to and from the chat route. Nothing is stored between requests."""
