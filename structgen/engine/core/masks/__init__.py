"""Each sample's matcher, and the masks that it gives."""
