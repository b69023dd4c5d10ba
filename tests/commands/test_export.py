"""What an export holds, what it leaves alone, and how it fails."""

import json
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import jobs
import reference
import tiny
import tiny_vision
from rankshift import JobError
from rankshift.chat.tokenizer import Tokenizer
from rankshift.device import Device
from rankshift.models import files
from rankshift.models.export import export, export_to, have_trained_the_same
from rankshift.models.loading import Pretrained
from rankshift.models.module import Model
from rankshift.models.rounding import rounded
from rankshift.storage.run_folder import RunFolder

IDS = torch.tensor([[1, 50, 60, 70]])


def trained(make_config, source, *overrides, dtype=torch.float32):
    """The arguments of an export, with every trained parameter moved."""
    config = make_config(f"model.name={source}", *overrides)
    found = files.locate(config.model.name, revision=config.model.revision)
    model = Model(found, dtype, Device(), run=config)
    model.pretrained.finish()
    for parameter in model.parameters.values():
        parameter.data = parameter.data + 0.05 * torch.randn_like(parameter)
    return config, model, Tokenizer(found, config).backend


def load_module(found, classifies=False, dtype=torch.float32):
    pretrained = Pretrained(found, dtype, classifies)
    pretrained.finish()
    return pretrained.module


def logits(model):
    return model.eval()(IDS).logits.detach()


def trained_logits(model):
    model.module.set_attn_implementation("eager")
    return logits(model.module)


def tensors_in(folder):
    return {n: t for f in Path(folder).glob("*.safetensors") for n, t in load_file(f).items()}


def save_adapter(base, folder, task="CAUSAL_LM", size=1.0, **settings):
    """Returns peft's own model with it."""
    settings = {"r": 2, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type=task, **settings))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data = 0.05 * size * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.mark.parametrize("share_of_a_gap", [0, 0.01, -0.3, 2.5])
def test_rounding_keeps_a_change_on_average_and_errs_by_less_than_a_gap(share_of_a_gap):
    gap = 2.0**-7
    for start in (1.5, -1.5):
        exact = torch.full((1000, 1000), start + share_of_a_gap * gap)
        found = rounded(exact, torch.bfloat16, "layer").double()
        assert (found.mean() - start) / gap == pytest.approx(share_of_a_gap, rel=0.03)
        assert (found - exact).abs().max() < gap


@pytest.mark.parametrize("classifies", [False, True])
def test_a_small_adapter_that_comes_in_is_not_rounded_away(tiny_model, tmp_path, classifies):
    """The policy, a teacher and a reward model all load through `Pretrained`."""
    source = tiny.save_classifier("llama", tmp_path / "base") if classifies else tiny_model()

    def weights(model):
        matrices = (each for name, each in model.named_parameters() if "proj" in name)
        return torch.cat([each.detach().double().flatten() for each in matrices])

    base = load_module(files.locate(str(source)), classifies, dtype=torch.bfloat16).float()
    before = weights(base)
    task = "SEQ_CLS" if classifies else "CAUSAL_LM"
    adapted = save_adapter(base, tmp_path / "adapter", task, size=0.002)
    change = weights(adapted.merge_and_unload()) - before

    def kept(found):
        return (found - before) @ change / (change @ change)

    loaded = load_module(files.locate(str(tmp_path / "adapter")), classifies, dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.bfloat16}
    assert kept(weights(loaded)) == pytest.approx(1, abs=0.1)
    assert kept((before + change).bfloat16().double()) < 0.6


@pytest.mark.parametrize(
    ("settings", "is_joined"),
    [
        ({}, True),
        ({"target_modules": ["o_proj"], "use_rslora": True}, True),
        ({"use_dora": True}, False),
        ({"modules_to_save": ["norm"]}, False),
    ],
)
def test_an_adapter_that_came_in_is_in_both_exports(
    make_config, tiny_model, tmp_path, settings, is_joined
):
    first = save_adapter(reference.load_model(tiny_model()), tmp_path / "first", **settings)
    config = make_config(f"model.name={tmp_path / 'first'}")
    start = load_module(files.locate(config.model.name), dtype=torch.float32)
    assert torch.allclose(logits(start), logits(first), atol=1e-4)

    arguments = trained(make_config, tmp_path / "first", "lora={rank: 3, targets: [q_proj]}")
    expected = trained_logits(arguments[1])
    export_to(*arguments, tmp_path / "out")
    shutil.rmtree(tmp_path / "first")
    adapter = tmp_path / "out/adapter"
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        peft.AutoPeftModelForCausalLM.from_pretrained(adapter),
        load_module(files.locate(str(adapter)), dtype=torch.float32),
    ):
        assert torch.allclose(logits(model), expected, atol=1e-4)
    assert (adapter / "base").exists() != is_joined


def test_an_adapter_names_its_bases_commit_and_is_loaded_over_that(
    make_config, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--lab--tiny"
    old, new = "a" * 40, "b" * 40
    for commit in (old, new):
        shutil.copytree(tiny_model(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(new)
    settings = f"model.revision={old}", "lora={rank: 2, export: adapter}"
    export_to(*trained(make_config, "lab/tiny", *settings), tmp_path / "out")
    written = peft.PeftConfig.from_pretrained(tmp_path / "out")
    assert (written.base_model_name_or_path, written.revision) == ("lab/tiny", old)
    assert files.locate(str(tmp_path / "out")).folder.name == old


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_unused_tensors_and_files_go_out_and_no_stale_copy_of_a_trained_one(
    make_config, tiny_model, tmp_path, family
):
    source = shutil.copytree(tiny_model(family), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    if family == "gpt2":
        # As it is published: without the prefix, and with its mask.
        tensors = {name.removeprefix("transformer."): each for name, each in tensors.items()}
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
    else:
        # As in Qwen3's small models, which hold their tied head twice.
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    head = {"mtp.fc.weight": torch.randn(3, 5)}
    save_file(head, source / "mtp.safetensors", {"format": "pt"})
    places = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(head, "mtp.safetensors")
    index = {"metadata": {}, "weight_map": places}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    kept = {
        "LICENSE": "terms",
        "preprocessor_config.json": "{}",
        "chat_template.json": '{"chat_template": "of a processor"}',
        "additional_chat_templates/tool_use.jinja": "with tools",
    }
    (source / "additional_chat_templates").mkdir()
    for name, text in (kept | {"trainer_state.json": "{}", "optimizer.pt": ""}).items():
        (source / name).write_text(text)

    arguments = trained(make_config, source)
    expected = trained_logits(arguments[1])
    export_to(*arguments, tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.allclose(logits(exported), expected, atol=1e-4)
    found = tensors_in(tmp_path / "out")
    assert found.keys() - exported.state_dict().keys() == head.keys()
    assert torch.equal(found["mtp.fc.weight"], head["mtp.fc.weight"])
    assert "lm_head.weight" not in found
    assert {name: (tmp_path / "out" / name).read_text() for name in kept} == kept
    assert not {"trainer_state.json", "optimizer.pt"} & {
        p.name for p in (tmp_path / "out").iterdir()
    }


def test_a_multimodal_model_loads_in_the_dtype_and_with_the_template_of_its_run(
    make_config, tmp_path
):
    source = tiny.save_with_vision(tmp_path / "source")
    AutoModelForImageTextToText.from_pretrained(source).bfloat16().save_pretrained(source)
    (source / "chat_template.json").write_text('{"chat_template": "the old one"}')
    (tmp_path / "new.jinja").write_text("the new one")
    arguments = trained(make_config, source, f"model.chat_template={tmp_path}/new.jinja")
    export_to(*arguments, tmp_path / "out")
    exported, report = AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert torch.equal(exported.lm_head.weight, arguments[1].head.weight)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "the new one"
    assert not (tmp_path / "out/chat_template.json").exists()


@contextmanager
def files_of_at_most(size):
    """As on a full disk, a write beyond this fails inside whichever library makes it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


# The first to fail is then Python, safetensors, tokenizers, and safetensors in the model.
@pytest.mark.parametrize("size", [0, 2_000, 5_900, 50_000])
def test_a_write_that_fails_gives_one_message_and_leaves_nothing(
    make_config, tiny_model, tmp_path, size
):
    arguments = trained(make_config, tiny_model(), "lora={rank: 2, targets: [q_proj, v_proj]}")
    with pytest.raises(JobError) as failure, files_of_at_most(size):
        export_to(*arguments, tmp_path / "out")
    assert str(failure.value) == f"cannot write {tmp_path / 'out'}: File too large."
    assert not list(tmp_path.iterdir())


def test_a_runs_new_model_replaces_the_old_whole_and_keeps_the_users_files(
    make_config, tiny_model, tmp_path
):
    run = RunFolder(tmp_path)
    export(*trained(make_config, tiny_model(), "lora.rank=2"), run.model, run.adapter)
    (run.model / "plots").mkdir()
    own = [run.model / "README.md", run.model / "plots/a.txt", run.adapter / "README.md"]
    for path in own:
        path.write_text("mine")
    before = jobs.snapshot(tmp_path)
    arguments = trained(make_config, tiny_model(), "lora={rank: 2, export: adapter}")
    with (
        pytest.raises(JobError, match=r"too large\. The training is saved"),
        files_of_at_most(2000),
    ):
        export(*arguments, run.model, run.adapter)
    assert jobs.snapshot(tmp_path) == before

    export(*arguments, run.model, run.adapter)
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "model"]
    for folder in (run.model, run.adapter):
        exported = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        assert torch.allclose(logits(exported), trained_logits(arguments[1]), atol=1e-4)
    assert not (run.model / "model.safetensors").exists()


def test_a_file_that_appears_during_an_export_is_left_alone(make_config, tiny_model, tmp_path):
    for name in ("out", ".out.partial", ".out.old.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("mine")
    before = jobs.snapshot(tmp_path)
    with pytest.raises(JobError, match="Directory not empty"):
        export_to(*trained(make_config, tiny_model()), tmp_path / "out")
    assert jobs.snapshot(tmp_path) == before


def test_runs_are_compared_by_what_they_trained_and_not_by_how_it_was_merged(
    make_config, tiny_model, tmp_path
):
    runs = [RunFolder(tmp_path / name) for name in ("first", "same", "other")]
    for run, seed in zip(runs, (1, 1, 2), strict=True):
        torch.manual_seed(seed)
        arguments = trained(make_config, tiny_model(), "lora.rank=2", dtype=torch.bfloat16)
        export(*arguments, run.model, run.adapter)
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(runs[0].adapter, dtype=torch.bfloat16)
    shutil.rmtree(runs[0].model)
    plain.merge_and_unload().save_pretrained(runs[0].model)
    assert [have_trained_the_same(runs[0], run) for run in runs[1:]] == [True, False]


def test_a_frozen_towers_adapter_that_came_in_stays_in_the_export(make_config, tmp_path):
    base = tiny_vision.save_model("qwen2_vl", tmp_path / "base")
    save_adapter(AutoModelForImageTextToText.from_pretrained(base), tmp_path / "first")
    settings = ("lora={rank: 3, export: adapter}", "model.vision_tower=frozen")
    export_to(*trained(make_config, tmp_path / "first", *settings), tmp_path / "out")

    def tower(adapter):
        model = AutoModelForImageTextToText.from_pretrained(base)
        merged = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
        return torch.nn.utils.parameters_to_vector(merged.model.visual.parameters())

    assert torch.allclose(tower(tmp_path / "out"), tower(tmp_path / "first"), atol=1e-5)
