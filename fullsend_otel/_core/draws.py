"""What one run has used and drawn of its shared budgets, window by window, in nanodollars."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from fullsend_otel._core.shared_budget import Account, Budget


class Share(Struct):
    """One run's part of one account."""

    account: Account
    # The time from which the run's spend goes to this account.
    since: float = 0.0
    spent: int = 0
    unconfirmed: int = 0
    # The most that its requests in flight can cost.
    held: int = 0
    # What the account has set aside for the run, with all that the run has used.
    drawn: int = 0
    # What the run could use in all, if other runs gave back what they may. None until it is known.
    within_reach: int | None = None

    @property
    def used(self) -> int:
        """What the run has spent, or may have, or may yet with the requests in flight."""
        return self.spent + self.unconfirmed + self.held

    @property
    def spare(self) -> int:
        """What is drawn and not used. It is negative after an overshoot."""
        return self.drawn - self.used


class Draws:
    """Divides a run's spend among its accounts. The caller brings the clock and the lock.

    A request counts in the window in which it was admitted, as that window's money covers it.
    """

    def __init__(self, scopes: Sequence[tuple[Budget, dict[str, str]]], now: float) -> None:
        # For each budget, a share for each window that the run has been in, the oldest first.
        self._budgets = [[Share(Account.of(budget, scope, now))] for budget, scope in scopes]
        self.spent = self.unconfirmed = self.held = 0

    @property
    def used(self) -> int:
        """What the run has used in all windows."""
        return self.spent + self.unconfirmed + self.held

    @property
    def current(self) -> list[Share]:
        """The run's share of each budget's present window."""
        return [shares[-1] for shares in self._budgets]

    @property
    def past(self) -> list[Share]:
        """Its shares of windows that have ended."""
        return [share for shares in self._budgets for share in shares[:-1]]

    @property
    def spare(self) -> int:
        """What the run can use without asking the store."""
        return min((share.spare for share in self.current), default=0)

    @property
    def is_known(self) -> bool:
        """Whether the store has answered for every present window."""
        return all(share.within_reach is not None for share in self.current)

    def ceiling(self) -> int | None:
        """Return what the run could use in all. None is for no dollar limit, or no answer yet."""
        ceilings = [
            self.used - share.used + share.within_reach
            for share in self.current
            if share.within_reach is not None and share.account.budget.max_nanos is not None
        ]
        return min(ceilings, default=None) if self.is_known else None

    def enter_windows(self, now: float) -> None:
        """Begin a share, with nothing drawn, for each budget whose window has ended."""
        for shares in self._budgets:
            account = shares[-1].account
            if account.resets_at and now >= account.resets_at.timestamp():
                following = Account.of(account.budget, account.scope, now)
                shares.append(Share(following, since=account.resets_at.timestamp()))

    def follow(
        self, spent: int, unconfirmed: int, holds: Iterable[tuple[float, int]], at: float
    ) -> None:
        """Take in the run's totals. What has changed in them counts for the time `at`.

        `holds` has the time of admission and the amount of each request in flight.
        """
        holds = list(holds)
        for shares in self._budgets:
            _add(shares, at, "spent", spent - self.spent)
            _add(shares, at, "unconfirmed", unconfirmed - self.unconfirmed)
            for share in shares:
                share.held = 0
            for admitted_at, most in holds:
                _share_at(shares, admitted_at).held += most
        self.spent, self.unconfirmed = spent, unconfirmed
        self.held = sum(most for _, most in holds)

    def hold(self, most: int) -> None:
        """Count one more request in flight, ahead of the next `follow`."""
        self.held += most
        for share in self.current:
            share.held += most

    def give_back(self, keep: int) -> None:
        """Stop counting on any spare money beyond `keep`, before the store is told so."""
        for share in self.current:
            share.drawn = min(share.drawn, share.used + keep)

    def accept(self, answers: Mapping[str, tuple[int, int]]) -> None:
        """Take in what is drawn and what is within reach, by the id of each account."""
        for share in self.current:
            if answer := answers.get(share.account.id):
                share.drawn, share.within_reach = answer


def _share_at(shares: Sequence[Share], moment: float) -> Share:
    return next((share for share in reversed(shares) if share.since <= moment), shares[0])


def _add(shares: Sequence[Share], moment: float, figure: str, change: int) -> None:
    """Change a figure of the share of that moment. What that cannot give up, the others do."""
    for share in (_share_at(shares, moment), *reversed(shares)):
        before = getattr(share, figure)
        setattr(share, figure, max(0, before + change))
        change = min(0, before + change)
        if not change:
            return
