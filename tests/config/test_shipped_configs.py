"""The recipes have their sources' values, and every shipped config asks for what it needs."""

from types import SimpleNamespace

import pytest
from transformers import AutoConfig

import jobs
import rankshift
from groups import answer, rewards_of, scored, scores_of, unscored
from rankshift.algorithm.presets import Algorithm
from rankshift.chat.tokenizer import Tokenizer
from rankshift.models.files import ModelFiles
from rankshift.preflight.settings import check_settings
from rankshift.slurm.submit import plan_memory

EXAMPLES = jobs.ROOT / "examples"
SHIPPED = sorted([*EXAMPLES.glob("*.yaml"), *EXAMPLES.glob("recipes/*.yaml")])
NAMES = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
# By a part of the model's name.
SHAPES = {
    "1.5B": ("qwen2", 1536, 8960, 28, 12, 2, 128, 151936),
    "Qwen2.5-7B": ("qwen2", 3584, 18944, 28, 28, 4, 128, 152064),
    "Qwen3-8B": ("qwen3", 4096, 12288, 36, 32, 8, 128, 151936),
    "deepseek-math-7b": ("llama", 4096, 11008, 30, 32, 32, 128, 102400),
    "Qwen3-30B-A3B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936),
    "Qwen2.5-32B": ("qwen2", 5120, 27648, 64, 40, 8, 128, 152064),
    "70B": ("llama", 8192, 28672, 80, 64, 8, 128, 128256),
}


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(jobs.ROOT)


def recipe(name, *overrides):
    return rankshift.load_config(EXAMPLES / f"recipes/{name}.yaml", overrides)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_each_setting_has_an_effect_and_a_gpu_job_asks_for_its_plans_memory(
    path, tmp_path, warnings
):
    config = rankshift.load_config(path)
    check_settings(config, None)
    if "gpu_memory_gib" not in path.read_text():
        assert "recipes" not in path.parts
        return
    assert config.slurm.mem_bytes
    (shape,) = (shape for name, shape in SHAPES.items() if name in config.model.name)
    AutoConfig.for_model(**dict(zip(NAMES, shape, strict=True))).save_pretrained(tmp_path)
    fewest = config.slurm.min_nodes or config.slurm.nodes
    for each in (config, rankshift.load_config(path, [f"slurm.nodes={fewest}"])):
        plan_memory(
            each,
            SimpleNamespace(model=ModelFiles(tmp_path), frozen={}, eval_data=[], image_tokens=0),
        )
    assert warnings == []


def test_dapo_has_the_values_of_verls_script():
    config = recipe("dapo")
    rollout = config.rollout
    algorithm = Algorithm.of(config)
    assert (config.steps, config.epochs, rollout.tensor_parallel) == (320, None, 4)
    assert (rollout.prompts_per_step, rollout.samples_per_prompt) == (512, 16)
    assert rollout.prompts_per_step // config.train.updates_per_step == 32
    assert (algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip) == (0.2, 0.28, 10)
    assert algorithm.average == "tokens"


def test_open_r1_averages_over_tokens_and_leaves_the_first_tag_to_the_model(tiny_model):
    config = recipe("open_r1", "data.system_prompt=Think.")
    assert Algorithm.of(config).average == "tokens"
    tokenizer = Tokenizer(ModelFiles(tiny_model()), config)
    prompt = tokenizer.decode(tokenizer.encode("Why?"), skip_special=False)
    assert prompt == "<s>Think.<\uff5cUser\uff5c>Why?<\uff5cAssistant\uff5c>"


def test_open_r1_gives_the_scores_of_its_own_reward_functions():
    tagged = "<think>\nhm\n</think>\n<answer>\n{}\n</answer>".format
    # What open-r1's accuracy_reward, format_reward and tag_count_reward return.
    theirs = {
        tagged(r"\boxed{12}"): (1, 1, 1),
        tagged("$12$"): (1, 1, 1),
        tagged("12"): (0, 1, 1),
        tagged("the answer is 12"): (0, 1, 1),
        tagged(r"\boxed{13} no, \boxed{12}"): (0, 1, 1),
        "<think>\n" + tagged("12") + "\nmore": (0, 1, 0.75),
        "x\n<think>\nhm\n</think>\n</think>\n<answer>\n12\n</answer>\n</answer>": (0, 0, 0.75),
        "12": (0, 0, 0),
    }
    row = {"solution": r"We add. So $\boxed{12}$."}
    group = scored(recipe("open_r1"), unscored(list(map(answer, theirs)), row))
    assert rewards_of(group) == list(map(sum, theirs.values()))
    assert scores_of(group)["math"] == [accuracy for accuracy, _, _ in theirs.values()]
