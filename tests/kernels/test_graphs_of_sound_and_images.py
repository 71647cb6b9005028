"""`generate()` with `graphs=True` for Whisper and for vision-language models."""

# ruff: noqa: F811

import copy
from functools import partial

import pytest
import torch
from test_graphs import assert_same_scores, replays, scores_of, small_graphs, with_graphs  # noqa: F401
from tiny_models import Unbuildable, any_config, any_model, architectures, prompts, transformers

from tunedb.runtime.op import Op
from tunedb_kernels.models.workload import workload_of

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

PAD, IMAGE = 0, 255


def with_copy(stock, max_batch=2, max_context=16):
    for parameter in stock.parameters():  # so that no bias is zero
        parameter.data += 0.05 * torch.randn_like(parameter)
    stock.generation_config.eos_token_id = None
    report = with_graphs(ours := copy.deepcopy(stock), None, max_batch, max_context)
    assert report.replaced.get("") == "graphs", report.left[""]
    return stock, ours


def whisper(device="cpu", **changes):
    """Its decoder has fewer layers than its encoder, as the distilled ones have."""
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 48, "encoder_layers": 3}
    sizes |= {"init_std": 0.2, "begin_suppress_tokens": [7], "decoder_start_token_id": 1}
    torch.manual_seed(0)
    config = any_config("whisper", **sizes | changes)
    return transformers.WhisperForConditionalGeneration(config).to(device).eval()


def sound(batch, device="cpu"):
    features = torch.randn(batch, 8, 20, generator=torch.Generator().manual_seed(batch))
    return {"input_features": features.to(device), "force_unique_generate_call": True}


def test_whispers_steps_give_the_stock_scores_for_each_new_sound(device, replays):
    stock, ours = with_copy(whisper(device), 4, 32)
    for batch, tokens in ((1, 3), (3, 18), (2, 3)):
        assert_same_scores(ours, stock, sound(batch, device), tokens)
    assert replays == ["step"] * (2 + 17 + 2)


def test_whisper_takes_earlier_text_that_is_padded_on_the_left(device, replays):
    (stock, ours), text = with_copy(whisper(device), 4), prompts(device)[1]
    earlier = {f"decoder_{name}": value for name, value in text.items()}
    assert_same_scores(ours, stock, sound(3, device) | earlier, 4)
    assert replays == ["step"] * 3


def test_whisper_goes_on_in_the_ordinary_way_up_to_its_last_position(device, replays):
    stock, ours = with_copy(whisper(device, max_target_positions=20))
    assert_same_scores(ours, stock, sound(2, device), 19)
    assert replays == ["step"] * 15


def test_requests_for_two_sounds_take_turns(device):
    stock, ours = with_copy(whisper(device))

    def interrupt(_, scores):
        assert_same_scores(ours, stock, sound(1, device), 2)
        return scores

    found = ours.generate(**sound(2, device), max_new_tokens=4, logits_processor=[interrupt])
    assert torch.equal(found, stock.generate(**sound(2, device), max_new_tokens=4))


def test_a_sound_of_another_length_and_beams_take_the_ordinary_path(replays):
    stock, ours = with_copy(whisper())
    shorter = transformers.modeling_outputs.BaseModelOutput(torch.randn(1, 6, 64))
    assert_same_scores(ours, stock, {"encoder_outputs": shorter, "force_unique_generate_call": True}, 3)
    assert torch.equal(*(model.generate(**sound(1), num_beams=2, max_new_tokens=3) for model in (ours, stock)))
    assert not replays


def test_a_change_to_whispers_decoder_is_noticed_and_one_to_its_encoder_keeps_the_graphs(replays):
    stock, ours = with_copy(whisper())
    for part, steps in (("encoder", 2), ("decoder", 0)):
        replays.clear()
        for model in (stock, ours):
            getattr(model.model, part).layers[0].register_forward_hook(lambda _, __, result: result.flip(2))
        assert_same_scores(ours, stock, sound(1), 3)
        assert replays == ["step"] * steps


def test_a_whisper_whose_step_is_not_the_known_one_gets_no_graphs(monkeypatch):
    assert "'eager'" in with_graphs(whisper(attn_implementation="eager")).left[""]
    assert "takes no heads of 4" in with_graphs(whisper(decoder_attention_heads=16)).left[""]
    model = whisper()
    model.model.decoder.layers[0].self_attn.layer_idx = 1
    assert "no graphs" in with_graphs(model).left[""]
    home = transformers.models.whisper.modeling_whisper
    monkeypatch.setattr(home, "create_causal_mask", lambda **_: torch.tensor([[[[-9.0]]]]))
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, **_: x * 2)
    assert "other logits" in with_graphs(whisper()).left[""]


def test_a_quantised_whisper_is_replayed(replays):
    with_graphs(ours := whisper(), "int8")
    replayed = scores_of(ours, sound(2), 3)
    assert replays == ["step"] * 2
    torch.testing.assert_close(replayed, scores_of(copy.deepcopy(ours), sound(2), 3), rtol=2e-3, atol=2e-3)


def test_the_lines_of_tuning_hold_what_whispers_graphs_call(monkeypatch):
    model, called = whisper(max_source_positions=40), set()
    config = model.config.to_dict() | {"architectures": [type(model).__name__]}
    limits = {"max_batch": 2, "max_context": 16, "dtype": "float32", "tensor_parallel": None, "quantize": None}
    lines, plan = workload_of(config, **limits), Op.plan
    monkeypatch.setattr(Op, "plan", lambda *args: called.add(args[2]) or plan(*args))
    with_graphs(model, max_batch=2, max_context=16)
    assert {(problem.op, *traits(problem.shape)) for problem in called} <= {
        (line["op"], *traits(line["shape"])) for line in lines
    }
    assert 40 in [problem.shape.get("S") for problem in called]
    assert "1..40" in [line["shape"].get("S") for line in lines]


def traits(shape):
    return sorted((name, value) for name, value in shape.items() if name not in ("M", "B", "S"))


def with_images(count, rest, batch=1, device="cpu"):
    """Each sequence has one image of `count` tokens. All but the first are padded."""
    rows = [[PAD] * row + [3, 252, *[IMAGE] * count, 253, *range(10 + row, 14)] for row in range(batch)]
    ids = torch.tensor(rows)
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long(), **rest(ids)}
    return {name: value.to(device) for name, value in inputs.items()}


def pictures(ids):
    return {"pixel_values": torch.randn(len(ids), 3, 16, 16)}


def pictures_with_types(ids):
    return pictures(ids) | {"token_type_ids": (ids == IMAGE).long()}


def tiles(ids):
    return {"pixel_values": torch.randn(len(ids), 1, 3, 16, 16)}


def patches(ids, width=3 * 2 * 4 * 4):
    grids = torch.tensor([[1, 4, 6]] * len(ids))
    types = (ids == IMAGE).int()
    return {"pixel_values": torch.randn(24 * len(ids), width), "image_grid_thw": grids, "mm_token_type_ids": types}


SHALLOW = {"text_config": {"num_hidden_layers": 2}}
IN_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
QWEN3 = {"text_config": IN_THREE_AXES, "vision_config": {"deepstack_visual_indexes": [0]}}
SHUFFLED = {"downsample_factor": 2, "alignment_intermediate_size": 64}
SEEING = {  # changes to the config, an image's tokens, and its other inputs
    "llava": (SHALLOW | {"vision_config": {"num_hidden_layers": 2}}, 16, pictures),
    "gemma3": (SHALLOW | {"mm_tokens_per_image": 4}, 4, pictures_with_types),
    "qwen2_5_vl": (SHALLOW | {"vision_config": {"window_size": 16, "fullatt_block_indexes": [1]}}, 6, patches),
    "qwen2_vl": ({}, 6, patches),
    "qwen3_vl": (QWEN3, 6, patches),
    "qwen3_vl_moe": (QWEN3, 6, patches),
    "glm4v": ({}, 6, patches),
    "idefics3": ({"scale_factor": 2}, 4, tiles),
    "smolvlm": ({"scale_factor": 2}, 4, tiles),
    "aya_vision": (SHUFFLED, 4, pictures),
    "cohere2_vision": (SHUFFLED, 4, pictures),
}
QUICK = "llava", "qwen2_5_vl"


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.release) for k in SEEING])
def test_the_steps_after_an_image_give_the_stock_scores(kind, device, replays):
    changes, count, rest = SEEING[kind]
    stock, ours = with_copy(any_model(kind, "vision", device, **changes), 2, 32)
    for batch in (1, 2):  # the first leaves hooks on the tower, or offsets on the model
        assert_same_scores(ours, stock, with_images(count, rest, batch, device), 5)
    assert replays == ["step"] * 8
    assert_same_scores(ours, stock, prompts(device)[0], 3)
    assert replays.count("step") == 10


def test_a_step_that_would_get_more_than_its_token_takes_the_ordinary_path(replays):
    changes, count, rest = SEEING["qwen2_5_vl"]
    stock, ours = with_copy(any_model("qwen2_5_vl", "vision", **changes), 1, 32)
    ends_in_an_image = with_images(count, rest)
    for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
        ends_in_an_image[name] = ends_in_an_image[name][:, : 2 + count]
    assert_same_scores(ours, stock, ends_in_an_image, 3)
    assert_same_scores(ours, stock, prompts()[0], 3, is_causal=False)
    assert not replays


@pytest.mark.release
@pytest.mark.parametrize("kind", architectures("vision"))
def test_every_vision_language_model_gives_the_stock_scores_on_text(kind, replays):
    try:
        model = any_model(kind, "vision")
        scores = partial(scores_of, model, tokens=6, eos_token_id=None)
        wanted = [scores(prompt) for prompt in prompts()]
    except Exception as error:
        pytest.skip(f"{'cannot be built' if isinstance(error, Unbuildable) else 'stock fails'}: {error}")
    report = with_graphs(model)
    torch.testing.assert_close([scores(prompt) for prompt in prompts()], wanted, rtol=2e-3, atol=2e-3)
    assert not replays or "graphs" in report.replaced.values()


def test_a_model_with_two_configs_of_text_is_told_why_it_gets_no_graphs():
    parts = {"text_encoder": any_config("t5"), "decoder": any_config("musicgen_decoder")}
    config = transformers.MusicgenConfig(**parts, audio_encoder=transformers.EncodecConfig())
    with torch.device("meta"):
        model = transformers.MusicgenForConditionalGeneration(config)
    assert with_graphs(model).left[""].startswith("no graphs")
