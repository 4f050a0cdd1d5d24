"""The same result on any pool. This folder runs on real GPUs, the fake one and the CPU."""

import pytest

from tests.support import devices, mlp
from tests.support.cases import OVER_GLOO, REGRESSION, assert_close, disturbed, script
from tests.support.examples import calm_and_disturbed
from tests.support.jobs import Job, run

ON_ITS_DEVICE = "assert batch[0].device == run.device and run.device.type == os.environ['DEVICE']"


def test_the_demo_trains_through_a_grow_a_kill_and_a_shrink_to_the_calm_digest(tmp_path):
    steps = 200 if devices.chosen == "cuda" else 16
    stops = [steps * eighths // 8 for eighths in (1, 3, 4, 6)]
    calm, _ = calm_and_disturbed("demo", tmp_path, [f"params.steps={steps}"], stops)
    losses = list(calm.metric("loss").values())
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("exact", [False, True])
def test_one_two_and_three_workers_train_as_a_plain_loop_does(tmp_path, exact):
    text, env = mlp.script(in_loss=ON_ITS_DEVICE), {"DEVICE": devices.chosen, **OVER_GLOO}
    jobs = [run(tmp_path, text, workers, exact=exact, env=env) for workers in (1, 2, 3)]
    for job in jobs:
        mlp.assert_matches_reference(job)
        assert not job.events("worker_lost") and not job.events("warning"), job.story()
    assert not exact or len({job.report.digest for job in jobs}) == 1


CONVOLUTIONS = """
torch.set_default_dtype(torch.float32)
torch.backends.cudnn.benchmark = True  # as many scripts have it
data = TensorDataset(torch.randn(40, 3, 8, 8), torch.randint(5, (40,)))
layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten()
model = nn.Sequential(*layers, nn.Linear(288, 5)).to(device)
"""
BUILT = "run.build(lambda: nn.Sequential(*layers, nn.Linear(288, 999), nn.Linear(999, 5)))"


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "bfloat16 weights"])
def test_mixed_precision_changes_no_bit_through_upsets(tmp_path, precision):
    dtype, _, weights = precision.partition(" ")
    train = f"""
    dtype, whole = torch.{dtype}, {bool(weights)}
    opt = torch.optim.AdamW(model.to(dtype if whole else None).parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device.type, 2.0**20, enabled=dtype == torch.float16)
    run.track(model=model, opt=opt, scaler=scaler)

    def loss_fn(batch):
        assert device.type == "cpu" or not torch.backends.cudnn.benchmark
        with torch.autocast(device.type, dtype, enabled=not whole):
            scores = model(batch[0].to(dtype) if whole else batch[0])
        assert scores.dtype == dtype
        return {{"loss": F.cross_entropy(scores.float(), batch[1]), "weight": (batch[1] + 1).sum()}}

    for step in run.steps(data, batch_size=20, micro_batch_size=5, epochs=8, loader_workers=1):
        opt.zero_grad()
        step.log(loss=step.backward(loss_fn, scaler=scaler))
        scaler.step(opt); scaler.update()
    result = lambda: scaler.get_scale()
    """
    text = script(CONVOLUTIONS, train)
    calm, upset = run(tmp_path, text, exact=True), disturbed(tmp_path, text, 16, exact=True)
    assert upset.report.digest == calm.report.digest
    losses = list(calm.metric("loss").values())
    assert losses[-1] < 0.8 * losses[0]
    assert dtype != "float16" or upset.load() == calm.load() < 2**20  # so it has overflowed


def test_a_compiled_model_changes_no_bit_through_a_grow_and_a_kill(tmp_path):
    backend = "inductor" if devices.chosen == "cuda" else "aot_eager"
    train = f"""
    opt = torch.optim.AdamW(model.to(device).parameters(), lr=0.01)
    result = model.state_dict
    if run.params["compile"]:
        model = torch.compile(model, backend={backend!r}, fullgraph=True)
    run.track(model=model, opt=opt)
    for step in run.steps(data, batch_size=8, micro_batch_size=2, epochs=2):
        opt.zero_grad(); step.backward(loss_fn); opt.step()
    """
    text, spec = script(REGRESSION, train), {"exact": True, "params": {"compile": True}}
    calm = run(tmp_path, text, **spec)
    with Job(tmp_path, text, 1, [2, 5], **spec) as job:
        job.run_to(2)
        job.resize(2)
        leader, _ = job.run_to(5).workers
        job.resize(1)
        job.kill(leader)
        assert job.succeed().digest == calm.report.digest
    assert_close(job.load(), run(tmp_path, text, params={"compile": False}).load())


@pytest.mark.parametrize("level", ["optimizer", "full"])
def test_sharding_changes_no_bit_through_upsets(tmp_path, level):
    train = """
    opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device.type)
    run.track(model=model, opt=opt, scaler=scaler)

    def loss_fn(batch):
        with torch.autocast(device.type, torch.bfloat16):
            return F.cross_entropy(model(batch[0]), batch[1])

    for step in run.steps(data, batch_size=20, micro_batch_size=5, epochs=4):
        opt.zero_grad(); step.backward(loss_fn, scaler=scaler)
        scaler.unscale_(opt); nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(opt); scaler.update()
    """
    built = CONVOLUTIONS.replace("nn.Sequential(*layers, nn.Linear(288, 5)).to(device)", BUILT)
    calm = run(tmp_path, text := script(built, train), exact=True)
    upset = disturbed(tmp_path, text, 8, exact=True, shard=level, memory_limit="64GiB")
    assert upset.report.digest == calm.report.digest
