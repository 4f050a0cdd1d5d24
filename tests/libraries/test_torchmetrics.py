"""torchmetrics' metrics come out as in one process."""

from tests.support.cases import REGRESSION, assert_close, join, reference, script, upset

SETUP = join(
    REGRESSION,
    """
    import torchmetrics as tm
    from torchmetrics.classification import *
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    held_out = TensorDataset(torch.randn(300, 4), torch.randint(2, (300,)))
    auc, seen = BinaryAUROC(), []
    several = tm.MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryConfusionMatrix()])
    others = {"r": tm.PearsonCorrCoef(), "most": tm.MaxMetric(), "error": tm.MeanSquaredError()}

    def update(b):
        scores = model(b[0])[:, 0].sigmoid()
        auc.update(scores, b[1]), several.update(scores, b[1])
        others["r"].update(scores, b[1].double()), others["most"](scores)

    def training_loss(b):
        others["error"].update(model(b[0]), b[1])
        return loss_fn(b)

    def note():
        seen.append([several.compute(), {name: it.compute() for name, it in others.items()}])
        several.reset(), [it.reset() for it in others.values()]

    result = lambda: (seen, auc.compute())
    """,
)
TRAIN = """
run.track(model=model, opt=opt, auc=auc)
for epoch in range(4):
    for step in run.steps(data, batch_size=20, micro_batch_size=3, epochs=1, shuffle=False):
        opt.zero_grad(); step.backward(training_loss); opt.step()
    run.evaluate(held_out, update, micro_batch_size=32)
    if run.is_leader:
        note()
"""
PLAIN = """
for epoch in range(4):
    for batch in batches(x, y, size=20):
        opt.zero_grad(); training_loss(batch).backward(); opt.step()
    with torch.no_grad():
        update(held_out.tensors)
    note()
"""


def test_metrics_tracked_or_not_in_training_and_evaluation_through_upsets(tmp_path):
    job = upset(tmp_path, script(SETUP, TRAIN), 3, 5, 7)
    assert_close(job.load(), reference(SETUP, PLAIN), 1e-5)
