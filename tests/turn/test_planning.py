"""`plan_turn`, which needs neither a scheduler nor a device."""

import pytest

from vllm_overlay.plan import Capabilities, Plan, Processing, SamplerKind, Segment
from vllm_overlay.reasons import Reason
from vllm_overlay.scheduler.planning import Pace, ScheduledStep, plan_turn

GREEDY = SamplerKind(Processing.NONE, -1)
TOP_K = SamplerKind(Processing.TOP_K_TOP_P, -1)
EVERYTHING = SamplerKind(Processing.ALL, 20)
GRAPHS = Capabilities(max_rows=2, max_tokens=16, kinds=(GREEDY, TOP_K, EVERYTHING))
PACE = Pace(usual=4, beside_vllm=2)


def step(steps_left, prompt_ids=(), num_tokens=2, **samplers):
    req_ids = [*dict.fromkeys([*steps_left, *prompt_ids])]
    return ScheduledStep(
        req_ids,
        dict.fromkeys(req_ids, GREEDY) | samplers,
        steps_left,
        list(prompt_ids),
        num_tokens,
        is_plain_decode=not prompt_ids,
        wants_prompt_logprobs=False,
        has_media=False,
    )


def burst(num_steps, sampler=GREEDY, num_logprobs=-1):
    return Segment([*num_steps], [*num_steps.values()], sampler, num_logprobs, True)


def test_a_decode_is_one_burst_in_which_each_request_stops_at_its_limit():
    plan = plan_turn(step({"a": 9, "b": 1}), GRAPHS, PACE)
    assert plan == Plan((burst({"a": 4, "b": 2}),))
    assert plan.later_steps() == {"a": 3, "b": 1}


def test_a_burst_follows_a_prompt_whose_first_token_leaves_early():
    plan = plan_turn(step({"a": 9, "b": 9}, ["b"]), GRAPHS, PACE)
    first = Segment(["a", "b"], [1, 1], GREEDY)
    assert plan == Plan((first, burst({"a": 3, "b": 3})), None, ("b",))


def test_an_unfinished_prompt_is_left_out_of_the_burst():
    plan = plan_turn(step({"a": 9}, ["b"]), GRAPHS, PACE)
    assert plan.later_steps() == {"a": 3}
    assert plan.early_req_ids == ()


def test_the_cheapest_sampler_covers_all_that_the_requests_want():
    wants_logprobs = SamplerKind(Processing.NONE, 3)
    plan = plan_turn(step({"a": 0, "b": 0}, a=TOP_K, b=wants_logprobs), GRAPHS, PACE)
    assert plan.segments == (burst({"a": 1, "b": 1}, EVERYTHING, 3),)


def test_a_request_on_vllms_path_leaves_the_other_a_short_burst():
    plan = plan_turn(step({"a": 9, "b": 9}, b=Reason.MANY_LOGPROBS), GRAPHS, PACE)
    first = Segment(["a", "b"], [1, 1], None)
    assert plan == Plan((first, burst({"a": 1})), Reason.MANY_LOGPROBS, ("b",))


def test_a_prompt_with_media_is_vllms_and_a_whole_burst_follows_for_all():
    scheduled = step({"a": 9, "b": 9}, ["b"])._replace(has_media=True)
    segments = Segment(["a", "b"], [1, 1], None), burst({"a": 3, "b": 3})
    plan = plan_turn(scheduled, GRAPHS, PACE)
    assert plan == Plan(segments, Reason.MULTIMODAL, ("b",))


@pytest.mark.parametrize(
    ("scheduled", "graphs", "reason", "later_steps"),
    [
        (step({"a": 9}, ["a"], 17), GRAPHS, Reason.NUM_TOKENS, {"a": 3}),
        (step({"a": 9, "b": 9, "c": 9}), GRAPHS, Reason.BATCH_SIZE, {}),
        (step({"a": 9}), Capabilities(why_none=Reason.LORA), Reason.LORA, {}),
        (
            step({"a": 9}, a=TOP_K),
            Capabilities(2, 16, kinds=(GREEDY,), failed=(TOP_K,)),
            Reason.SELF_CHECK,
            {},
        ),
    ],
)
def test_a_step_that_no_graph_serves_is_vllms(scheduled, graphs, reason, later_steps):
    plan = plan_turn(scheduled, graphs, PACE)
    assert plan.segments[0].sampler is None
    assert (plan.reason, plan.later_steps()) == (reason, later_steps)
