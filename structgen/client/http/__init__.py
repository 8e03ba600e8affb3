"""The server's protocol, and the two ways to reach a server."""
