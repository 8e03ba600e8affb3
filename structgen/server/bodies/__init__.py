"""A request's body: counted before it is built, built in slices, and charged to a bound of memory."""
