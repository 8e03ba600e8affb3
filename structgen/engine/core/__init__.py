"""The engine's core: it owns the device and turns prompts into tokens. Start reading at `stepper.Stepper.step`."""
