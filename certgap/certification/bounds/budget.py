"""A verifier's work is counted in domains, never in seconds, so that its results repeat."""

from collections.abc import Callable


class Budget:
    """The domains that are left. Each margin or neuron whose bound is optimised on a domain counts as one."""

    def __init__(self, domains: int, on_spend: Callable[[int], None]) -> None:
        self.left, self.spent, self._on_spend = domains, 0, on_spend

    def spend(self, domains: int) -> None:
        self.left, self.spent = self.left - domains, self.spent + domains
        self._on_spend(domains)

    def part(self, domains: float) -> "Budget":
        """At most so many of these domains."""
        return Budget(int(min(domains, self.left)), self.spend)
