"""What needs a real device. Workers on one GPU sum over Gloo; with a GPU each, over NCCL."""

import pytest

from tests.support import mlp
from tests.support.cases import REGRESSION, assert_close, disturbed, script
from tests.support.clusters import RayCluster
from tests.support.jobs import Job, run
from tests.support.ray_attempts import RayDriver

GPU = {"resources": {"gpu": 1, "cpu": 1}}
ON_DEVICE = mlp.script(in_loss="assert batch[0].is_cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("exact", [False, True])
def test_workers_on_one_device_train_as_a_plain_loop_does(tmp_path, exact):
    job = disturbed(tmp_path, ON_DEVICE, mlp.STEPS, exact=exact, **GPU)
    mlp.assert_matches_reference(job)
    assert (
        not exact or job.report.digest == run(tmp_path, ON_DEVICE, exact=True, **GPU).report.digest
    )


@pytest.mark.cuda
def test_float16_autocast_with_a_scaler_and_pinned_loaders(tmp_path):
    train = """
    model.insert(1, nn.BatchNorm1d(8))
    model, data = model.float().to(run.device), TensorDataset(x.float(), y.float())
    opt, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    run.track(model=model, opt=opt, scaler=scaler)
    for step in run.steps(data, batch_size=20, micro_batch_size=5, epochs=5, loader_workers=1):
        opt.zero_grad()
        step.backward(torch.autocast("cuda", torch.float16)(loss_fn), scaler=scaler)
        scaler.step(opt); scaler.update()
    model.cpu()
    """
    text = script(REGRESSION, train)
    upset = disturbed(tmp_path, text, 10, exact=True, **GPU)
    assert_close(upset.load(), run(tmp_path, text, exact=True, **GPU).load(), 0)


@pytest.mark.ray
@pytest.mark.cuda(devices=2)
@pytest.mark.parametrize("exact", [False, True])
def test_nccl_is_aborted_and_made_again_when_a_peer_dies_in_a_step(tmp_path, exact):
    text = mlp.script(in_second_loss="if step.index == 4: die_once()")
    with RayCluster(cpus=4, gpus=2) as cluster:
        ray = RayDriver(cluster, cluster.head.id)
        with Job(tmp_path, text, 2, [1, 8], exact=exact, begin=ray.begin, **GPU) as job:
            job.run_to(1)
            job.run_to(8)
            job.succeed()
        ray.close()
    mlp.assert_matches_reference(job)
    assert len(job.events("recovered")) == 1 and not job.events("resumed")
