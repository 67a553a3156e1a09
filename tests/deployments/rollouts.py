"""What an RL trainer does with an engine: sample, sleep, update the weights, wake."""

from pathlib import Path

from safetensors.torch import load_file

from tests.support.engine import Job, run_jobs
from tests.support.grammars import guided
from tests.support.mixes import greedy

_SAMPLED = dict(temperature=1, n=2, max_tokens=24, logprobs=0)
JOBS = [
    # These two share a block, which the cache must forget with the old weights.
    Job([5, 6, 7, 8] * 5, _SAMPLED | dict(seed=1)),
    Job([5, 6, 7, 8] * 15, _SAMPLED | dict(seed=2, logit_bias={0: 5.0}), arrives=1),
    greedy([9] * 70, 20, logprobs=2, stop=["ea", "y"]),
    guided({"regex": "([0-4][a-e]){9}"}, arrives=2, logprobs=0),
]


def reload_from_disk(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def hand_over_tensors(llm, folder):
    """This needs `weight_transfer_config={"backend": "inproc"}`."""
    weights = load_file(Path(folder) / "model.safetensors")
    llm.init_weight_transfer_engine({"init_info": {}})
    llm.start_weight_update()
    llm.update_weights({"update_info": {"weights": weights.items()}})
    llm.finish_weight_update()


def rollouts(llm, update_weights, folder):
    """Two with the first weights, and a third with those in `folder`."""
    runs = [run_jobs(llm, JOBS)]
    llm.sleep(level=1)
    llm.wake_up()
    runs.append(run_jobs(llm, JOBS))
    llm.sleep(level=2)
    llm.wake_up(["weights"])
    update_weights(llm, folder)
    llm.wake_up(["kv_cache"])
    return [*runs, run_jobs(llm, JOBS)]
