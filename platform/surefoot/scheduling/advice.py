"""Whether more workers would help a job, in one sentence."""

import math

from surefoot.jobs.methods import MAX_FACTOR
from surefoot.jobs.spec import JobSpec
from surefoot.scheduling.reasons import count
from surefoot.scheduling.steptime import StepModel

AS_FAST = 1.05  # a step that takes this much longer is not worth more workers


def advise(model: StepModel, spec: JobSpec, batch_size: float, noise_scale: float | None) -> str:
    cap = model.micro_batches
    sizes = model.sizes(1, cap)
    fastest = min(map(model.seconds, sizes))
    enough = next(size for size in sizes if model.seconds(size) <= AS_FAST * fastest)
    speedup = model.seconds(1) / model.seconds(enough)
    growth = _growth(batch_size, noise_scale)
    grow = f"the batch could grow {growth} times" if growth else None

    if enough == cap and speedup >= (cap + 1) / 2:  # the added workers are at least half used
        batches = "1 micro-batch caps" if cap == 1 else f"{cap} micro-batches cap"
        other = "a smaller micro_batch_size would make room for more"
        if noise_scale is not None and not grow:
            other = f"a larger batch would add little, but {other}"
        return f"{batches} this job at {count(cap, 'worker')}; {grow or other}."

    limit = "More than 1 worker adds little"
    if enough == cap:
        limit = f"Even its cap of {cap} workers is only {speedup:.1f} times as fast as one"
    elif enough > 1:
        limit = f"More than {enough} workers, {speedup:.1f} times as fast as one, add little"
    exchange = model.seconds(cap) - model.serial - model.compute(cap)
    if exchange > model.serial:
        cure = "raise sync.every" if spec.sync.periodic else "try a periodic sync method"
        return f"{limit}, because of communication; {grow or cure}."
    share = min(1, model.serial / model.seconds(enough))
    cure = "speed up the loop's body, such as the optimiser and logging"
    return f"{limit}, because {share:.0%} of a step is work that each repeats; {grow or cure}."


def _growth(batch_size: float, noise_scale: float | None) -> int | None:
    """Up to the noise scale, a larger batch takes at most twice the samples to the same loss."""
    if noise_scale is None or noise_scale < 2 * batch_size:
        return None
    return min(MAX_FACTOR, 2 ** math.floor(math.log2(noise_scale / batch_size)))
