"""Checks on a page in Playwright, and jobs for it to show."""

import time

from surefoot.protocol.reports import Event, MetricPoint

LOSS = "[data-metric=loss]"


def log(api, job, values, name="loss", first=0):
    api.record(job, [MetricPoint(time.time(), name, s, v) for s, v in enumerate(values, first)])


def running(api, workers=(), **spec):
    job = api.submit(**spec)
    api.move(job, "running", workers=workers)
    api.record(job, [Event(time.time(), "worker_joined", "Worker w1 joined.", "w1")])
    return job


def collect_errors(page):
    """A list that grows by each console error, policy violation and uncaught exception."""
    errors = []
    page.on("console", lambda said: said.type == "error" and errors.append(said.text))
    page.on("pageerror", lambda error: errors.append(error.stack or error.message))
    return errors


def until_drawn(page, chart, condition="true", timeout=120):
    """Waits until a chart's `data` and `layout`, as plotly has them, meet a condition."""
    page.locator(chart).scroll_into_view_if_needed()
    # Not `wait_for_function`: that compiles its text in the page, which the policy forbids.
    script = f"""async ([chart, deadline]) => {{
      const began = performance.now();
      for (;;) {{
        const {{ data, layout }} = document.querySelector(`${{chart}} .canvas`) ?? {{}};
        if (data?.length && ({condition})) return data;
        if (performance.now() - began > deadline) throw new Error(JSON.stringify(data));
        await new Promise((resume) => setTimeout(resume, 10));
      }}
    }}"""
    return page.evaluate(script, [chart, timeout * 1000])
