"""One trial of the probe: a few of a step's samples, cut in two ways."""

import math
from contextlib import suppress
from dataclasses import dataclass, field

from surefoot.training.data.batching import Rows
from surefoot.training.forward import changes
from surefoot.training.gradients.divisors import Totals, totals_of
from surefoot.training.losses.comparison import Difference, Gradient, combine
from surefoot.training.losses.passes import Inconclusive, Pass, Passes

_SURE = 1e-3
_REPEATS, _REPEATS_IF_RANDOM = 2, 12
Cut = list[Rows]  # micro-batches


@dataclass
class Finding:
    """An error is the relative one of the gradient, and 0 where rounding explains it."""

    by_samples: float | None = None  # or by the function's own weights; None if it cannot be told
    by_divisors: float | None = None  # None without a cross-entropy
    prefers_samples: bool = False
    needs_two_passes: bool = False
    is_sum: bool = False
    unit: float | None = None
    failure: str = ""  # the function's last error, if nothing could be told
    alike: dict[str, bool] = field(default_factory=dict)  # buffers without a rule, if they change


def cuts(sizes: list[int], first: int, second: int) -> list[tuple[Cut, Cut]]:
    """The best way to cut these micro-batches' samples twice, and then one that keeps the shape."""
    size = min(sizes[first], sizes[second])
    if size == 1:
        one, other = (first, range(1)), (second, range(1))
        return [([[one, other]], [[one], [other]])] if first != second else []
    start, end = range(size // 2), range(size // 2, size)
    whole = [(first, start), (second, end)]
    swapped = [whole, [(second, start), (first, end)]]
    unswapped = [[(first, range(size))], [(second, range(size))]]
    return [([whole], [[it] for it in whole]), *[(swapped, unswapped)] * (first != second)]


@dataclass
class Trial:
    passes: Passes
    one: Cut
    other: Cut

    def run(self, judge_loss: bool) -> Finding:
        """Raises `Inconclusive`."""
        one, other = self._run(self.one), self._run(self.other)
        finding = Finding(alike=self._compare_changes(one, other))
        if judge_loss:
            with suppress(Inconclusive):
                self._judge(finding, one, other)
        return finding

    def _run(self, cut: Cut, variant: int = 0, totals: Totals | None = None) -> list[Pass]:
        sizes = [sum(len(rows) for _, rows in it) for it in cut]
        return [
            self.passes.run(rows, variant, totals, size / sum(sizes))
            for rows, size in zip(cut, sizes, strict=True)
        ]

    def _compare_changes(self, one: list[Pass], other: list[Pass]) -> dict[str, bool]:
        merged, theirs = _merged(one), _merged(other)
        alike = {}
        for key in sorted(merged.keys() | theirs.keys()):
            rule, _, name = key
            ours, its = merged.get(key), theirs.get(key)
            if rule == "same":
                count = changes.add({key: ours}, {key: its})[key][1] if ours and its else 0
                # Only another size shows `+= len(x)` for what it is.
                alike[name] = int(count) == len(one) + len(other) and len(one) != len(other)
            elif not (
                ours and its and ours[0].equal(its[0]) and changes.alike(ours[1], its[1]).all()
            ):
                raise changes.parameter_depends_on_batch(name)
        return alike

    def _judge(self, finding: Finding, one: list[Pass], other: list[Pass]) -> None:
        every = [*one, *other]
        eps, noise = max(it.eps for it in every), list[Difference]()

        def error(difference: Difference) -> float:
            if not difference.exceeds(eps):
                return 0.0
            if any(it.batch_statistics for it in every) or self._is_for_one_size(one, other):
                raise Inconclusive
            # A function's own random numbers can come out alike a few times, by chance.
            while difference.exceeds(eps, noise) and len(noise) < (
                _REPEATS_IF_RANDOM if any(it.exceeds(eps) for it in noise) else _REPEATS
            ):
                again = _by_weight(self._run(self.one, len(noise) + 1))
                noise.append(Difference.between(_by_weight(one), again))
            return difference.relative if difference.exceeds(eps, noise) else 0.0

        plain = Difference.between(_by_weight(one), _by_weight(other))
        if any(it.weight is not None for it in every):
            # Weights of the script's own choice on a plain mean are meant as they are given.
            unweighted = Difference.between(_by_samples(one), _by_samples(other))
            plain = unweighted if unweighted.relative < plain.relative else plain
        divided = self._by_divisors(finding, one, other, plain)
        if not any(math.isfinite(it.relative) for it in (plain, divided) if it):
            raise Inconclusive
        if divided is not None and divided.relative < _SURE * plain.relative and plain.exceeds(eps):
            by_samples = plain.relative  # rounding is small, so it need not be measured
        else:
            by_samples = error(plain) if math.isfinite(plain.relative) else math.inf
        if divided is not None:
            finding.by_divisors = error(divided)
            finding.prefers_samples = not by_samples and divided.relative > 2 * plain.relative + eps
            finding.needs_two_passes &= bool(by_samples)
        elif any(it.terms for it in every):  # such as one for each sample
            finding.prefers_samples = True
        finding.by_samples = by_samples
        if by_samples and len(one) == 1:
            added = {name: it * len(other) for name, it in _combined(other, [1, 1]).items()}
            finding.is_sum = not Difference.between(one[0].gradient, added).exceeds(eps, noise)

    def _by_divisors(
        self, finding: Finding, one: list[Pass], other: list[Pass], plain: Difference
    ) -> Difference | None:
        totals, theirs = (totals_of(it.terms for it in cut) for cut in (one, other))
        add_up = totals.keys() == theirs.keys() and all(
            math.isclose(totals[site][1], theirs[site][1], rel_tol=1e-9) for site in totals
        )
        if not totals or not add_up:
            return None
        every, samples = [*one, *other], sum(it.samples for it in one)
        if (site := every[0].one_term) and all(it.one_term == site for it in every):
            finding.unit = totals[site][1] / samples or None
            sides = (_combined(cut, [it.terms[site][1] for it in cut]) for cut in (one, other))
            return Difference.between(*sides)
        finding.needs_two_passes = True
        in_proportion = all(
            math.isclose(it.terms.get(site, (0, 0))[1] / it.samples, total / samples)
            for it in every
            for site, (_, total) in totals.items()
        )
        if in_proportion and not plain.exceeds(max(it.eps for it in every)):
            return plain
        first = one if len(one) == 1 else self._run(self.one, totals=totals)
        second = self._run(self.other, totals=totals)
        return Difference.between(_by_samples(first), _by_samples(second))

    def _is_for_one_size(self, one: list[Pass], other: list[Pass]) -> bool:
        """Whether the function takes the micro-batch's size as given, and so was misused here."""
        if len(one) > 1:
            return False
        sizes, (whole,) = self.passes.request.batch.sizes, one
        if max(sizes) > 1:
            return all(max(sizes) in it.constants for it in (whole, *other))
        return not Difference.between(whole.gradient, other[0].gradient).exceeds(whole.eps)


def _merged(cut: list[Pass]) -> changes.Changes:
    """The changes that have no rule."""
    merged: changes.Changes = {}
    for it in cut:
        changes.add(merged, {k: v for k, v in it.changes.items() if k[0] in ("same", "elements")})
    return merged


def _combined(cut: list[Pass], weights: list[float]) -> Gradient:
    return combine([it.gradient for it in cut], weights)


def _by_samples(cut: list[Pass]) -> Gradient:
    return _combined(cut, [it.samples for it in cut])


def _by_weight(cut: list[Pass]) -> Gradient:
    return _combined(cut, [it.samples if it.weight is None else it.weight for it in cut])
