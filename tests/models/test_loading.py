"""A model is read one parameter at a time, and gets the bits that `from_pretrained` gives it."""

import json
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import jobs
import tiny
from rankshift import InputError
from rankshift.device import Device
from rankshift.models import lora
from rankshift.models.files import locate
from rankshift.models.loading import Pretrained
from rankshift.models.module import Model
from rankshift.models.weights import Weights

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def check_same_bits(folder, expected, dtype, classifies=False):
    """Reads the model in pieces that begin and end inside parameters."""
    model = Model(locate(str(folder)), dtype, Device(), classifies=classifies)
    flat = torch.zeros(model.layout.elements, dtype=dtype)
    for start in range(0, len(flat), 50_001):
        span = slice(start, min(start + 50_001, len(flat)))
        model.read_pretrained(span, flat[span])
    model.view(Weights(0, flat, model.layout))
    for kind in ("named_parameters", "named_buffers"):
        found, wanted = (dict(getattr(each, kind)()) for each in (model.module, expected))
        assert list(found) == list(wanted)
        for name, tensor in wanted.items():
            tensor = tensor.to(dtype) if kind == "named_parameters" else tensor
            assert found[name].dtype == tensor.dtype, name
            assert torch.equal(found[name], tensor), name
    assert model.module.state_dict().keys() == expected.state_dict().keys()
    return model


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "bloom", "codegen", *tiny.FAMILIES])
def test_each_family_has_the_bits_of_from_pretrained(tiny_model, name):
    expected = AutoModelForCausalLM.from_pretrained(tiny_model(name), dtype=torch.bfloat16)
    check_same_bits(tiny_model(name), expected, torch.bfloat16)


def test_a_reward_model_and_the_text_of_a_multimodal_one_do_too(tmp_path):
    folder = tiny.save_classifier("llama", tmp_path / "classifier")
    expected = AutoModelForSequenceClassification.from_pretrained(folder)
    check_same_bits(folder, expected, torch.float32, classifies=True)
    folder = tiny.save_with_vision(tmp_path / "multimodal")
    check_same_bits(folder, AutoModelForCausalLM.from_pretrained(folder), torch.float32)


def in_shards(folder, tensors):
    """The folder also has a file that its index does not list."""
    places = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == shard}, folder / shard)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({EMBEDDING: 0 * tensors[EMBEDDING]}, folder / "model-old.safetensors")


def in_one_file(change):
    return lambda folder, tensors: save_file(change(tensors), folder / "model.safetensors")


FORMS = {
    "shards": in_shards,
    "pickle": lambda folder, tensors: torch.save(
        tensors | {HEAD: tensors[EMBEDDING]}, folder / "pytorch_model.bin"
    ),
    "fp16": in_one_file(lambda tensors: {name: each.half() for name, each in tensors.items()}),
    "no prefix": in_one_file(lambda old: {n.removeprefix("model."): t for n, t in old.items()}),
    "only the head": in_one_file(lambda old: {n.replace(EMBEDDING, HEAD): old[n] for n in old}),
    "a head that differs": in_one_file(lambda tensors: tensors | {HEAD: -tensors[EMBEDDING]}),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_tied_checkpoint_does_too(tiny_model, tmp_path, form):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    FORMS[form](folder, tensors)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model = check_same_bits(folder, expected, torch.bfloat16)
    assert (HEAD in model.parameters) == (form == "a head that differs")
    assert model.shares_prompts


@pytest.mark.parametrize(("name", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_merged_on_the_way_give_the_bits_of_a_merge_of_the_whole(
    tiny_model, tmp_path, name, dtype
):
    base = tiny_model(name)
    expected = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    for folder in (tmp_path / "first", tmp_path / "second"):
        settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        adapted = peft.get_peft_model(
            AutoModelForCausalLM.from_pretrained(tiny_model(name)), settings
        )
        adapted.peft_config["default"].base_model_name_or_path = str(base)
        adapted.save_pretrained(folder, save_embedding_layers=False)
        expected = lora.merged_with(expected, folder)
        base = folder
    model = check_same_bits(base, expected, dtype)
    assert all(parameter.requires_grad for parameter in model.parameters.values())


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("self_attn.o_proj", 0, "has no model.layers.1.self_attn.o_proj.weight that fits"),
        ("self_attn.o_proj", 5, "has no model.layers.1.self_attn.o_proj.weight that fits"),
        ("mlp.experts.7.down_proj", 0, "has no model.layers.1.mlp.experts.down_proj that fits"),
        ("mlp.experts.7.up_proj", 5, "cannot load"),
    ],
)
def test_a_matrix_that_is_missing_or_short_is_refused_before_any_is_read(
    tiny_model, tmp_path, name, rows, message
):
    folder = shutil.copytree(tiny_model("Qwen3-MoE"), tmp_path / "model")
    tensors = load_file(tiny_model("Qwen3-MoE") / "model.safetensors")
    key = f"model.layers.1.{name}.weight"
    tensors[key] = tensors[key][:rows]
    save_file({n: t for n, t in tensors.items() if len(t)}, folder / "model.safetensors")
    with pytest.raises(InputError, match=message):
        Pretrained(locate(str(folder)), torch.float32)


# It prints the most private memory that reading each model takes, over the model's size. The flat
# weights lie in shared memory, as in a job.
MEASURE = """
import json, mmap, re, sys, threading, time, torch
from pathlib import Path
from transformers import AutoModelForCausalLM
from rankshift.device import Device
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.models.weights import Weights

def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def watch():
    while True:
        seen.append(private_bytes())
        time.sleep(0.001)

def ours(folder):
    model = Model(locate(folder), torch.bfloat16, Device())
    seen.append(private_bytes())
    flat = torch.frombuffer(mmap.mmap(-1, 2 * model.layout.elements), dtype=torch.bfloat16)
    model.read_pretrained(slice(0, len(flat)), flat)
    seen.append(private_bytes())
    model.view(Weights(0, flat, model.layout))
    assert model.shares_prompts
    return model.module

def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

def share(load, folder):
    before = private_bytes()
    seen.clear()
    module = load(folder)
    return (max(private_bytes(), *seen) - before) / (2 * module.num_parameters())

torch.set_num_threads(1)
seen = []
threading.Thread(target=watch, daemon=True).start()
for folder in sys.argv[1:3]:
    ours(folder)
print(json.dumps([[share(load, folder) for folder in sys.argv[3:]] for load in (ours, plain)]))
"""


def test_a_rank_has_no_copy_of_experts_or_of_a_checkpoint_in_another_dtype(tiny_model, tmp_path):
    sizes = {"num_hidden_layers": 24, "hidden_size": 256}
    dense = tiny.save_model("llama", tmp_path / "dense", intermediate_size=1536, **sizes)
    sizes |= {"num_experts": 8, "moe_intermediate_size": 192, "dtype": "bfloat16"}
    experts = tiny.save_model("Qwen3-MoE", tmp_path / "experts", **sizes)
    # The tiny models come first, so that no import is counted. glibc gives large blocks back.
    folders = tiny_model("llama"), tiny_model("Qwen3-MoE"), dense, experts
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    # On a CPU with bf16 instructions, oneDNN would keep compiled kernels, which are no weights.
    environment |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0", "LRU_CACHE_CAPACITY": "1"}
    status, output = jobs.finish(
        jobs.start(sys.executable, "-c", MEASURE, *folders, env=environment)
    )
    assert status == 0, output
    ours, plain = json.loads(output.splitlines()[-1])
    print(f"private memory over the model's size: {ours}, and with from_pretrained {plain}")
    assert max(ours) < 0.25
    assert min(plain) > 0.8
