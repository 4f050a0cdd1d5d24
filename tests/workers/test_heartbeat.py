from surefoot.training.progress import Progress
from surefoot.workers import heartbeat


def test_a_beat_is_of_one_moment_though_the_script_moves_on_meanwhile(monkeypatch):
    monkeypatch.setattr(heartbeat, "_STILL", -1)
    progress = Progress()
    waiting = progress.doing("waiting")

    def mask(stack):  # called as the stack is read
        waiting.__enter__()
        return stack

    heart = heartbeat.Heartbeat(progress, mask, 300)
    beats = [heart.beat()[0] for _ in range(3)]
    assert [(beat.ticks, beat.activity) for beat in beats] == [
        (0, "script"),
        (0, "script"),
        (1, "waiting"),
    ]
