"""The `torch` engines' GPU branches on the stand-in, in this process: results, waits and memory."""

import random

import pytest
import torch
from torch.profiler import profile
from transformers import AutoConfig

import groups as by_hand
import reference
import standin
import tiny
from in_process import (
    count_logits,
    count_rows,
    expected_gradient,
    generate,
    gradient_of,
    load,
    make_engine,
    make_trainer,
    plain,
    request,
)
from rankshift import device
from rankshift.device import Device, Pace, graphs, kernels
from rankshift.models.shape import Shape, head_gives_logits
from rankshift.offload import InterleavedAdamW
from rankshift.preflight.activations import Activations
from rankshift.train import packing
from rankshift.train.setup import TrainingSetup
from standin import kernels as standin_kernels


@pytest.fixture(autouse=True)
def forget_the_trials():
    kernels.flash_works.cache_clear()
    kernels.parts_work.cache_clear()


def group_of(prompt, *lengths):
    """The stored log-probabilities are near a random model's."""
    rng = random.Random(prompt)
    samples = [
        by_hand.sample_of(rng.choices(range(260), k=length), [-5.7] * length, reward=rng.random())
        for length in lengths
    ]
    return by_hand.group_of(rng.choices(range(260), k=prompt), samples)


def ids_of(drawn):
    return [[(by_hand.ids_of(each), each.ended) for each in group.samples] for group in drawn]


@pytest.mark.parametrize("name", [*tiny.SHARING, "windowed"])
def test_fixed_shapes_and_graphs_give_the_cpus_samples(tiny_model, monkeypatch, name):
    """Rows end and groups join within a stretch, and one group runs to the end of the context."""
    monkeypatch.setattr(device, "GPU_PACE", Pace(burst=4, stretch=12, alignment=16))
    monkeypatch.setattr(device, "_LEAST_KEYS_A_PART", 64)
    folder, ends = tiny_model(name), frozenset(range(200, 208))
    requests = [request(0, 7), request(1, 1, samples=1), request(2, 30, limit=1)]
    requests += [request(3, 509, limit=3), request(4, 12, limit=30)]
    on_cpu = generate(make_engine(load(folder), 0.8, ends), requests)
    with standin.installed() as gpu:
        groups = generate(make_engine(load(folder), 0.8, ends), requests, steps_apart=2)
    assert ids_of(groups) == ids_of(on_cpu)
    assert bool(gpu.replays) == bool(kernels.parts_work.cache_info().hits) == (name in tiny.SHARING)
    original = reference.load_model(folder)
    for sample in (sample for group in groups for sample in plain(group)):
        expected = reference.logprobs(original, sample, 0.8)
        assert sample["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_group_that_comes_back_for_a_turn_does_not_get_its_old_lane(tiny_model):
    engine = make_engine(load(tiny_model()), 1.0, frozenset())
    first, again = request(1, 5, limit=3), request(1, 9, limit=3)
    (alone,) = generate(engine, [again])
    engine.add(request(0, 4, limit=20))
    for each in (first, again):
        engine.add(each)
        while not (finished := engine.step().finished):
            pass
    assert [sample.ids for sample in finished.values()] == [s.ids.tolist() for s in alone.sequences]


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "windowed"])
def test_the_host_waits_at_most_once_in_8_decode_steps(tiny_model, name):
    with standin.installed() as gpu:
        engine = make_engine(load(tiny_model(name), torch.bfloat16), 1.0, frozenset({200}))
        for position in range(2):
            engine.add(request(position, 5, limit=100))
            engine.step()
        before, steps = gpu.waits, 0
        while engine.is_busy:
            steps += engine.step().work.decode_steps
        assert steps == 99
        assert gpu.waits - before <= steps / 8


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_micro_batch_waits_as_often_for_any_number_of_layers_or_samples(
    make_config, tmp_path, reproducible
):
    config, waits = make_config(f"reproducible={reproducible}"), []
    for layers, samples in ((1, 2), (5, 9)):
        folder = tiny.save_model("qwen3", tmp_path / str(layers), num_hidden_layers=layers)
        with standin.installed() as gpu:
            trainer = make_trainer(load(folder, torch.bfloat16), config)
            for _ in range(2):
                before = gpu.waits
                trainer.accumulate([group_of(5, *[7] * samples)])
            waits.append(gpu.waits - before)
    assert waits == [1 + reproducible] * 2


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", tiny.SHARING)
def test_the_flash_kernel_gives_the_plain_gradient_and_reads_a_prompt_once(
    make_config, tiny_model, monkeypatch, name, recompute
):
    # In fp32, so that rounding hides nothing.
    monkeypatch.setattr(standin_kernels, "FLASH_DTYPES", {torch.float32})
    monkeypatch.setattr(Device, "has_flash", lambda self, *_: self.is_gpu)
    monkeypatch.setattr(packing, "_InBlocks", None)
    config = make_config(f"train.activation_checkpointing={recompute}")
    # The second has so many copies of its prompt's keys that they are not kept.
    units = [[group_of(9, 1, 2, 20, 60), group_of(1, 1, 5)], [group_of(40, *[3] * 6)]]
    with standin.installed():
        model = load(tiny_model(name))
        read, trainer = count_rows(model.module.get_input_embeddings()), make_trainer(model, config)
        for unit in units:
            trainer.accumulate(unit)
        found = gradient_of([trainer], model, tokens=83 + 6 + 18)
    assert read == [9 + 79 + 1 + 4, 40 + 12]
    expected = expected_gradient(tiny_model(name), [group for unit in units for group in unit])
    assert reference.distance(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("head_size", "is_misaligned", "message"),
    [(12, False, "heads of 8"), (16, True, "its result is wrong")],
)
def test_a_flash_kernel_that_is_missing_or_wrong_is_left_with_a_warning(
    monkeypatch, head_size, is_misaligned, message
):
    warnings = []
    monkeypatch.setattr(kernels.log, "warning", warnings.append)
    if is_misaligned:
        monkeypatch.setattr(kernels, "varlen_attn", lambda q, k, v, *_, **__: v[:2].cumsum(0) / 2)
    with standin.installed():
        assert not Device().has_flash(torch.bfloat16, head_size)
    assert message in warnings[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_a_few_long_lanes_are_cut_into_parts_that_give_the_attention_of_the_whole(dtype, tolerance):
    """The lanes' keys end at different places, so that some parts are hidden altogether."""
    lanes, heads, size, multiprocessors = 2, 8, 16, 132
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(lanes, heads, 3, size, generator=generator).to(dtype)
    with standin.installed():
        cache = torch.empty(1, 2, heads, size, dtype=dtype)
        parts = Device().key_parts(lanes, cache, 32_000)
        assert Device().key_parts(64, cache, 32_000) == Device().key_parts(lanes, cache, 600) == 1
    assert multiprocessors <= lanes * heads * parts <= 4 * multiprocessors
    length = 16 * parts
    key, value = torch.randn(2, lanes, heads, length, size, generator=generator).to(dtype)
    is_hidden = torch.arange(length) >= torch.tensor([length - 5, 40]).view(lanes, 1, 1, 1)
    scores = (query.double() @ key.double().mT).masked_fill(is_hidden, -torch.inf)
    expected = scores.softmax(dim=-1) @ value.double()

    def cut(tensor):
        """From (lanes, heads, keys, size) to (lanes x parts, heads, keys of a part, size)."""
        return tensor.unflatten(2, (parts, -1)).transpose(1, 2).flatten(0, 1).cuda()

    with standin.installed():
        mask = cut((kernels.HIDDEN * is_hidden).to(dtype).mT).view(lanes * parts, 1, 1, -1)
        found = kernels.attend_in_parts(query.cuda(), cut(key), cut(value), mask, 1.0, parts).cpu()
    assert (found - expected).abs().max() < tolerance


@pytest.mark.parametrize(
    ("capability", "dtype", "has_graph"),
    [
        ((9, 0), torch.bfloat16, True),
        ((8, 0), torch.bfloat16, False),
        ((9, 0), torch.float32, False),
    ],
)
def test_experts_get_a_graph_only_where_their_kernel_does_not_wait(
    tiny_model, warnings, capability, dtype, has_graph
):
    graphs._warn_once.cache_clear()
    folder = tiny_model("Qwen3-MoE")
    with standin.installed(capability=capability) as gpu:
        engine = make_engine(load(folder, dtype), 1.0, frozenset())
        (group,) = generate(engine, [request(0, 7, limit=12)])
    assert bool(gpu.replays) == has_graph
    assert len(warnings) == (0 if has_graph else 1)
    for sample in plain(group):
        expected = reference.logprobs(reference.load_model(folder), sample, 1.0)
        error = (torch.tensor(sample["logprobs"]) - expected).abs().median()
        assert error < (1e-5 if dtype == torch.float32 else 0.02)


def test_the_flash_kernel_is_called_as_torch_2_11_allows(monkeypatch):
    newer = kernels.varlen_attn
    switch = {"enable_gqa": True} if kernels._HAS_GQA_SWITCH else {}

    def older(*tensors, scale, window_size):
        return newer(*tensors, scale=scale, window_size=window_size, **switch)

    monkeypatch.setattr(kernels, "varlen_attn", older)
    monkeypatch.setattr(kernels, "_HAS_GQA_SWITCH", False)
    with standin.installed():
        assert Device().has_flash(torch.bfloat16, 16)


def test_a_flash_kernel_that_takes_other_arguments_is_left_with_a_warning(monkeypatch, warnings):
    monkeypatch.setattr(kernels, "varlen_attn", lambda *tensors, is_causal: None)
    with standin.installed():
        assert not Device().has_flash(torch.bfloat16, 16)
    assert "unexpected keyword argument" in warnings[0]


def test_a_new_nccl_group_is_told_this_ranks_gpu(monkeypatch):
    """torch reads this variable, and without it takes the rank in the group for the GPU."""
    monkeypatch.setenv("LOCAL_RANK", "0")
    with standin.installed(count=4):
        Device(rank_on_node=3).configure(threads=1, reproducible=False)
    assert torch.distributed.get_node_local_rank() == 3


def test_a_long_completion_needs_no_mask_on_a_cpu(make_config, tiny_model, monkeypatch):
    monkeypatch.setattr(packing, "MOST_MASKED_TOKENS", 128)
    monkeypatch.setattr(packing, "_mask", None)
    model, group = load(tiny_model()), group_of(9, 140, 200)
    (trainer := make_trainer(model, make_config())).accumulate([group])
    found = gradient_of([trainer], model, tokens=340)
    assert reference.distance(found, expected_gradient(tiny_model(), [group])) < 1e-5


@pytest.mark.parametrize("name", tiny.PLAIN)
def test_the_plain_path_makes_logits_in_chunks_unless_the_model_caps_them(
    make_config, tiny_model, monkeypatch, name
):
    monkeypatch.setattr(Device, "logits_per_chunk", 20 * 260)
    model, group = load(tiny_model(name)), group_of(4, 30, 3, 12)
    trainer = make_trainer(model, make_config())
    logits = count_logits(model)
    trainer.accumulate([group])
    assert model.head_gives_logits == (name != "gemma2")
    assert logits[:3] == [20, 20, 5] or name == "gemma2"
    found = gradient_of([trainer], model, tokens=45)
    assert reference.distance(found, expected_gradient(tiny_model(name), [group])) < 1e-5


def peak_on_the_gpu(train):
    with standin.installed() as gpu:
        work, before = train(), gpu.used
        work()
        return gpu.peak - before


def peak_on_the_cpu(train):
    work, used, peak = train(), 0, 0
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    for event in sorted(events, key=lambda event: event.start_ns()):
        peak = max(peak, used := used + event.nbytes())
    return peak


@pytest.mark.parametrize(
    ("peak", "dtype"), [(peak_on_the_gpu, torch.bfloat16), (peak_on_the_cpu, torch.float32)]
)
def test_the_memory_for_a_sample_is_in_proportion_to_its_length(make_config, tmp_path, peak, dtype):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny.save_model("qwen3", tmp_path, max_position_embeddings=2**15, **sizes)

    def bytes_a_token(length):
        def train():
            trainer = make_trainer(load(folder, dtype), make_config())
            return lambda: trainer.accumulate([group_of(20, length, 1)])

        return peak(train) / length

    short, long = bytes_a_token(2000), bytes_a_token(20_000)
    print(f"bytes a token: {short:.0f} and {long:.0f}")
    assert 0.8 * short < long < 1.05 * short


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", ["like_qwen3", pytest.param("like_llama", marks=pytest.mark.long)])
def test_the_plan_has_the_activations_of_a_long_sample_whose_logits_come_in_chunks(
    make_config, tmp_path, monkeypatch, name, recompute
):
    monkeypatch.setattr(Device, "logits_per_chunk", chunk := 2**19)
    folder = tiny.save_model(name, tmp_path, max_position_embeddings=2048)
    sizes = "data.max_prompt_tokens=100", "rollout.max_new_tokens=900"
    config = make_config(
        *sizes, f"train={{micro_batch_tokens: 500, activation_checkpointing: {recompute}}}"
    )
    shape = Shape.read(folder)

    def train():
        trainer = make_trainer(load(folder, torch.bfloat16), config)
        return lambda: trainer.accumulate([group_of(100, 900, 1)])

    peak = peak_on_the_gpu(train) - 4 * shape.parameters
    planned = Activations(config, shape, 2, chunk, on_gpu=True).of_training(
        1000, TrainingSetup(activation_checkpointing=recompute)
    )
    print(planned / peak)
    assert 1 <= planned / peak <= 1.15


def test_the_gradient_sum_stays_from_step_to_step_and_goes_with_the_role(make_config, tiny_model):
    group = group_of(5, 7, 9)
    with standin.installed() as gpu:
        model = load(tiny_model())
        trainer, weights_alone, held = make_trainer(model, make_config()), gpu.used, []
        for _ in range(2):
            trainer.accumulate([group])
            found = gradient_of([trainer], model, tokens=16)
            trainer.finish_step()
            held.append(gpu.used - weights_alone)
        assert not any(part.any() for part in gradient_of([trainer], model, 1).values())
        trainer.sleep()
        assert [*held, gpu.used - weights_alone] == [4 * model.layout.elements] * 2 + [0]
    assert reference.distance(found, expected_gradient(tiny_model(), [group])) < 1e-5


@pytest.mark.parametrize("reproducible", [False, True])
def test_a_sum_that_waits_on_the_host_joins_the_one_on_the_gpu(
    make_config, tiny_model, reproducible
):
    groups = [group_of(prompt, 7, 9) for prompt in (3, 4, 5)]
    with standin.installed():
        model = load(tiny_model())
        trainer = make_trainer(model, make_config(f"reproducible={reproducible}"))
        for group in groups:
            trainer.sleep()
            trainer.accumulate([group])
        found = gradient_of([trainer], model, tokens=48)
    assert reference.distance(found, expected_gradient(tiny_model(), groups)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "is_plain"),
    [("qwen3_moe", True), ("phi3", True), ("cohere", False), ("granite", False)],
)
def test_a_model_that_scales_its_logits_is_told_from_one_that_does_not(tmp_path, kind, is_plain):
    AutoConfig.for_model(kind, num_hidden_layers=2).save_pretrained(tmp_path)
    assert head_gives_logits(tmp_path) == is_plain


def test_the_update_on_gpu_1_makes_no_context_on_gpu_0():
    with standin.installed(count=2):
        torch.cuda.set_device(1)
        parameter = torch.nn.Parameter(torch.ones(8192, device="cuda"))
        parameter.grad = torch.ones_like(parameter)
        options = {"gpu_fraction": 0.5, "residents": 0, "subgroup_size": 1024}
        InterleavedAdamW([parameter], lr=0.25, weight_decay=0, **options).step()
        assert parameter.tolist() == pytest.approx([0.75] * 8192)


def test_a_gpu_gets_larger_chunks_of_logits_and_no_cudnn_attention():
    with standin.installed(memory_bytes=80 * 10**9):
        (gpu := Device()).configure(threads=1, reproducible=False)
        assert gpu.logits_per_chunk // 152_000 > 1000
    assert not torch.backends.cuda.cudnn_sdp_enabled()
