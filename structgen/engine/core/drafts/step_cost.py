"""Learns what a step costs, which tells whether a guess is worth its tokens."""

_RATE = 0.2
_FIT_EVERY = 8
_FIRST_FIXED_TOKENS = 8  # Until steps of two sizes were seen, the fixed part counts for so many tokens.
_MOST_FIXED_TOKENS = 1000


class StepCost:
    """A step takes about `fixed_s + tokens * token_s`: reading the weights, and then arithmetic.

    The line goes through the recent mean of each doubling of size, so it holds for sizes that have become rare.
    """

    def __init__(self) -> None:
        self.fixed_s = self.token_s = 0.0
        self._means: dict[int, tuple[float, float]] = {}  # Tokens and seconds.
        self._num_steps = 0

    def note(self, num_tokens: int, seconds: float) -> None:
        size = num_tokens.bit_length()
        is_new = size not in self._means
        tokens, usual = self._means.get(size, (num_tokens, seconds))
        seconds = min(seconds, 2 * usual)  # A stall says nothing of the next step.
        self._means[size] = (tokens + _RATE * (num_tokens - tokens), usual + _RATE * (seconds - usual))
        self._num_steps += 1
        if is_new or self._num_steps % _FIT_EVERY == 0:
            self._fit()

    def _fit(self) -> None:
        """Least squares of the relative errors."""
        points = [(tokens, seconds, seconds**-2) for tokens, seconds in self._means.values()]
        total = sum(weight for _, _, weight in points)
        mean_tokens = sum(weight * tokens for tokens, _, weight in points) / total
        mean_s = sum(weight * seconds for _, seconds, weight in points) / total
        if len(points) == 1:
            slope = mean_s / (mean_tokens + _FIRST_FIXED_TOKENS)
        else:
            spread = sum(weight * (tokens - mean_tokens) ** 2 for tokens, _, weight in points)
            slope = sum(weight * (tokens - mean_tokens) * seconds for tokens, seconds, weight in points) / spread
        self.token_s = max(slope, mean_s / (mean_tokens + _MOST_FIXED_TOKENS))
        self.fixed_s = max(0.0, mean_s - self.token_s * mean_tokens)
