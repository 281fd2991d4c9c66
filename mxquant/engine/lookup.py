"""Prompt lookup: drafting the next tokens from what followed the same tokens earlier in the text."""

# The expected hit rate of a guess, by how many tokens before it match. The last one stands for longer matches too.
_HIT_RATES = (0.0, 0.0, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85)
_LEARNING_RATE = 0.1


class PromptLookup:
    """Drafts only tokens that are accepted with at least the probability `cost`, the share of a step that each takes.

    The guess for every token is scored, drafted or not. So the hit rates follow the text at no cost, and drafting stops
    while guesses fail. No clock is read, so a run can be repeated exactly.
    """

    def __init__(self, tokens: list[int], cost: float) -> None:
        self._tokens, self._cost, self._rates = list(tokens), cost, list(_HIT_RATES)
        self._followers: dict[tuple[int, ...], int] = {}  # the position after the latest occurrence of each n-gram
        for size in 2, 4:
            ngrams = zip(*(tokens[start:-1] for start in range(size)), strict=False)
            self._followers.update(zip(ngrams, range(size, len(tokens)), strict=False))
        self._guess = self._matched = 0  # where the likely next token is, and how many tokens before it match
        self._find_match()

    def append(self, token: int) -> None:
        tokens, hit = self._tokens, self._matched > 0 and self._tokens[self._guess] == token
        self._rates[self._matched] += _LEARNING_RATE * (hit - self._rates[self._matched])
        for size in 2, 4:
            self._followers[tuple(tokens[-size:])] = len(tokens)
        tokens.append(token)
        if hit:
            self._guess, self._matched = self._guess + 1, min(self._matched + 1, len(_HIT_RATES) - 1)
        else:
            self._find_match()

    def draft(self, limit: int) -> list[int]:
        """Up to `limit` tokens that probably come next."""
        draft: list[int] = []
        probability, period = 1.0, len(self._tokens) - self._guess
        for index in range(limit):
            probability *= self._rates[min(self._matched + index, len(_HIT_RATES) - 1)]
            if probability < self._cost:
                break
            draft.append(self._tokens[self._guess + index % period])  # A match may run into its own continuation.
        return draft

    def _find_match(self) -> None:
        tokens, self._matched = self._tokens, 0
        self._guess = self._followers.get(tuple(tokens[-4:])) or self._followers.get(tuple(tokens[-2:]), 0)
        longest = min(self._guess, len(_HIT_RATES) - 1)
        while self._matched < longest and tokens[self._guess - 1 - self._matched] == tokens[-1 - self._matched]:
            self._matched += 1
