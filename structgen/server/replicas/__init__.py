"""Several engines behind one port, on Ray Serve."""
