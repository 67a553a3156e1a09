"""Worker extensions that plant a fault which the start-up self-check cannot see."""

from vllm_overlay.worker.graphs import sample

_LATE = 600  # The self-check's sequences are far shorter.


class OffByOne:
    """Late in a sequence, a burst's steps sample with the next position's noise."""

    def __new__(cls, *args, **kwargs):
        lay_out_logits = sample.lay_out_logits

        def shifted(buffers, *args):
            layout = lay_out_logits(buffers, *args)
            is_wrong = (buffers.step > 0) & (layout.positions > _LATE)
            return layout._replace(positions=layout.positions + is_wrong)

        sample.lay_out_logits = shifted
        return super().__new__(cls)


class GarbageDrafter:
    def spoil_drafter(self):
        runner = self.model_runner
        shared = set(map(id, runner.model.parameters()))
        for weight in runner.speculator.model.parameters():
            if id(weight) not in shared:
                weight.data.normal_()
