"""A measured speed."""


class Rate:
    """Recent work counts for more."""

    def __init__(self) -> None:
        self._totals = (0.0, 0.0)

    def add(self, amount: float, seconds: float) -> None:
        done, spent = self._totals
        self._totals = (0.9 * done + amount, 0.9 * spent + seconds)

    @property
    def per_second(self) -> float | None:
        done, spent = self._totals
        return done / spent if done and spent else None
