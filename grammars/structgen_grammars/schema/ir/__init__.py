"""Terms and shapes: sets of JSON values, and the algebra on them."""
