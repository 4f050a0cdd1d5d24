"""Steps until an MLP is 84% right on Fashion-MNIST, at batch 16 and at eight times that."""

from statistics import median

from benchmarks.methods.jobs import FASHION, is_quick, metrics

_RULES = {
    "batch 16": None,
    **{rule: {"rule": rule, "factor": 8} for rule in ("none", "sqrt", "linear", "adascale")},
    "adascale, auto": {"rule": "adascale", "factor": "auto", "max_factor": 8},
}


def main() -> None:
    quick = is_quick(__doc__)
    steps = {"batch_size": 16, "micro_batch_size": 16}
    goal = 0.7 if quick else 0.84
    params = {"data": FASHION, "lr": 0.03, "steps": steps, "check_every": 25, "accuracy": goal}
    base = None
    for name, scaling in _RULES.items():
        runs = [
            metrics("fashion.py", 1, ["accuracy"], params=params, scaling=scaling, seed=seed)[0]
            for seed in range(1 if quick else 5)
        ]
        counts = sorted(max(accuracy) + 1 for accuracy in runs)
        base = base or median(counts)
        print(f"{name:15} {median(counts):6.0f} steps  {median(counts) / base:.2f}  of {counts}")


if __name__ == "__main__":
    main()
