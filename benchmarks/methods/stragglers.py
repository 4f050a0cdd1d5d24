"""Time per step when one of two workers has a third of a core, and what the noise scale costs."""

from statistics import fmean, median

from benchmarks.methods.jobs import is_quick, metrics
from surefoot.training.batch_scaling import BatchScaling

_SETTLED = 20  # steps


def _seconds(model: str, steps: int, rivals: int, balance: bool) -> dict[int, float]:
    params = {"model": model, "rivals": rivals, "steps": {"max_steps": steps}}
    (seconds,) = metrics("slowed.py", 2, ["seconds"], params=params, balance=balance)
    return {step: took for step, took in seconds.items() if step >= _SETTLED}


def main() -> None:
    quick = is_quick(__doc__)
    for model in ("mlp", "transformer", "cnn"):
        even, dealt = (
            1e3 * fmean(_seconds(model, 25 if quick else 60, 2, balance).values())
            for balance in (False, True)
        )
        print(f"{model}: even {even:.0f} ms, by speed {dealt:.0f} ms, {even / dealt:.2f} times")
        calm = _seconds(model, 40 if quick else 240, 0, False)
        every = BatchScaling.noise_every
        extra = median(took / calm[n - 1] - 1 for n, took in calm.items() if (n + 1) % every == 0)
        print(f"  reading the noise adds {extra / every:.2%} to a mean step")


if __name__ == "__main__":
    main()
