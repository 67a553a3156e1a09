"""What every deployment is held to."""

from tests.support.engine import assert_same

# torch's TCP store looks up the name of 127.0.0.1's IPv6 form. No DNS server is asked.
NO_DNS = {"RES_OPTIONS": "attempts:0"}


def assert_same_in_bursts(jobs, run, expected):
    assert_same(jobs, run, expected)
    num_stock = sum(run.counts[f"stock:{reason}"] for reason in run.stock_reasons)
    assert run.counts["graph"] > 9 * num_stock
    assert run.counts["graph"] > 1.5 * run.counts["turns"]
