from collections import Counter

from surefoot.protocol.reports import Event, LogLine, MetricPoint
from surefoot.supervision.backlog import LOG_BYTES, Backlog


def test_a_flood_of_lines_is_bounded_and_costs_no_metric_and_no_event():
    backlog, line, lines = Backlog(), LogLine(0, "w1", "x" * 8000), 20_000
    for step in range(lines):
        backlog.add(line)
        backlog.add(MetricPoint(0, "loss", step, 1.0))
    backlog.add(Event(0, "worker_lost", "It went."))
    stored, more = [], True
    while more:
        records, more = backlog.after(len(stored))
        assert backlog.after(len(stored))[0] == records  # a call that is made again loses nothing
        stored += records
    kinds = Counter(map(type, stored))
    assert 0.9 * LOG_BYTES < kinds[LogLine] * 8000 <= LOG_BYTES
    assert kinds[MetricPoint] == lines
    lost, warning = (record.message for record in stored if isinstance(record, Event))
    assert lost == "It went."
    assert warning.startswith(f"{lines - kinds[LogLine]} log lines were dropped")
    backlog.add(line)
    assert backlog.after(len(stored)) == ((line,), False)


def test_a_batch_of_very_many_metrics_spans_many_steps():
    backlog = Backlog()
    for step in range(30):
        for name in range(2000):
            backlog.add(MetricPoint(0, str(name), step, 1.0))
    records, more = backlog.after(0)
    assert records[-1].step >= 20 and more
