"""What the engine and the models need of the operating system."""
