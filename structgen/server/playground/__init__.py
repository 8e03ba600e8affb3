"""The page at `/`, which calls /convert, /check and /extract like any other client."""
