"""What follows one output while it is decoded."""
