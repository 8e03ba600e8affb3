"""Finding the dates, times, durations and numbers that a text spells in its own way, and what each stands for."""
