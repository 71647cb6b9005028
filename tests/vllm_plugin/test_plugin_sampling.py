"""Top-k and top-p in a whole engine of the real vLLM."""

import pytest
import real_vllm
import served
from served import ON, ON_GPU

pytestmark = [pytest.mark.vllm, pytest.mark.release]


def sample(folder):
    """With the plug-in's masks, and then with vLLM's. Each request has its own k and p."""
    from vllm import SamplingParams

    import tunedb
    from tunedb_kernels.vllm import races

    served.win_every_race()
    llm, [line] = served.start(folder, logprobs_mode="processed_logprobs", max_logprobs=-1, enable_prefix_caching=False)

    def kept():
        found = []
        for filters in ([{"top_k": 5}, {"top_p": 0.3}, {"top_k": 20, "top_p": 0.5}], [{"top_p": 0.2}], [{"top_k": 3}]):
            options = [SamplingParams(max_tokens=1, seed=1, logprobs=-1, detokenize=False, **each) for each in filters]
            for answer in llm.generate([{"prompt_token_ids": [1, 5, 7]}] * len(options), options, use_tqdm=False):
                [step] = answer.outputs[0].logprobs
                found.append(sorted(each.logprob for each in step.values() if each.logprob > -1000))
        return found

    calls, compiles = served.calls().get("top_k_top_p", 0), tunedb.stats().get("top_k_top_p", {}).get("compiles", 0)
    ours = kept()
    after = served.calls()["top_k_top_p"]
    assert after >= calls + 3
    assert tunedb.stats()["top_k_top_p"]["compiles"] == compiles
    races.wins = lambda *_: False
    theirs = kept()
    assert served.calls()["top_k_top_p"] == after
    return ours, theirs, line


@pytest.mark.parametrize("runner", ["0", "1"] if ON_GPU else ["0"])
def test_requests_keep_the_tokens_that_vllm_keeps(tmp_path, runner):
    served.save(tmp_path, num_hidden_layers=1)
    ours, theirs, line = real_vllm.call(sample, tmp_path, env=ON | {"VLLM_USE_V2_MODEL_RUNNER": runner})
    assert ours == [pytest.approx(each, abs=1e-4) for each in theirs]
    assert 5 <= len(ours[0]) < 10
    assert "1 top-k and top-p (to 4 tokens)" in line.partition("Left")[0]
