"""A reasoning model's thought: its markers, whether a reply has one, and parting it from the answer."""
