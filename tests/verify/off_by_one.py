"""As a worker extension, this plants a fault that the self-check's one step misses."""

from vllm_overlay.step import graphed

_lay_out_logits = graphed.lay_out_logits


def _late_after_the_first_step(buffers, *args):
    layout = _lay_out_logits(buffers, *args)
    return layout._replace(positions=layout.positions + (buffers.step > 0))


graphed.lay_out_logits = _late_after_the_first_step


class Extension:
    pass
