"""`rankshift plan`, against published times, arithmetic by hand, and the checks of `submit`."""

import importlib
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

import jobs
import rankshift
import tiny_vision
from rankshift import InputError
from rankshift.cli import app
from rankshift.commands.plan import basis, make_plan
from rankshift.commands.plan.inputs import find_inputs
from rankshift.config import sites, yaml_file
from rankshift.config.gpus import SHIPPED, find_gpu
from rankshift.config.job import SlurmConfig
from rankshift.models.files import ModelFiles
from rankshift.models.shape import Shape
from rankshift.preflight.settings import check_settings
from rankshift.simulate.estimate import Estimate
from rankshift.slurm.submit import check_request, plan_memory
from rankshift.train.setup import TrainingSetup
from report.stored_runs import write_run

EXAMPLES = jobs.ROOT / "examples"
ON_GPUS = [
    path
    for path in sorted([*EXAMPLES.glob("*.yaml"), *EXAMPLES.glob("recipes/*.yaml")])
    if "gpu_memory_gib" in path.read_text()
]
QWEN3_8B_PARAMETERS = 8.19e9


@pytest.fixture
def benchmark(monkeypatch):
    """Imports a script of benchmarks/."""
    monkeypatch.chdir(jobs.ROOT)
    monkeypatch.syspath_prepend(jobs.ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def config_only(benchmark, tmp_path_factory):
    """Gives a folder that has nothing but a published model's config.json."""
    parent = tmp_path_factory.getbasetemp() / "configs"
    return lambda name: benchmark("published_models").save_config(name, parent)


@pytest.fixture
def small(config_only, tmp_path):
    """Gives a config of few samples, whose data does not exist."""

    def make(*overrides, model="Qwen3-8B"):
        rollout = {"engine": "vllm", "prompts_per_step": 16, "max_new_tokens": 4000, "lag": 0}
        values = {
            "output": tmp_path / "run",
            "steps": 100,
            "model": {"name": config_only(model)},
            "data": {"path": "absent.jsonl"},
            "rollout": rollout,
            "slurm": {"time": "0"},
        }
        return rankshift.load_config(values, overrides)

    return make


def plan_of(config, gpu="h100", answer_tokens=2000, **options):
    return make_plan(config, gpu, answer_tokens, **{"prompt_tokens": 100, "nodes": [1]} | options)


def rows_of(config, *arguments, **options):
    lines = plan_of(config, *arguments, **options).json_lines()
    return {row["policy"]: row for row in map(json.loads, lines)}


def test_each_published_time_is_met_and_the_docs_give_its_error(benchmark, tmp_path):
    figures = benchmark("published_times").figures(tmp_path)
    assert len(figures) == 22
    assert [each for each in figures if abs(each.error) > each.allowed] == []
    page = (jobs.ROOT / "docs/planning.md").read_text().replace("\u2212", "-")
    in_the_docs = list(map(int, re.findall(r"\| ([+-]?\d+)% \|", page)))
    assert in_the_docs == pytest.approx([100 * each.error for each in figures], abs=3)


@pytest.mark.parametrize("all_counts", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("path", ON_GPUS, ids=lambda path: path.stem)
def test_each_shipped_config_gets_a_plan_that_submit_accepts(
    path, all_counts, config_only, warnings
):
    folder = config_only(rankshift.load_config(path).model.name)
    # What fits does not depend on the steps, and two are quick to simulate.
    own = [f"model.name={folder}", *([] if all_counts else ["steps=2"])]
    config = rankshift.load_config(path, own)
    nodes = None if all_counts else [config.slurm.nodes]
    plan = plan_of(config, answer_tokens=config.rollout.max_new_tokens / 4, nodes=nodes)
    rows = [json.loads(line) for line in plan.json_lines()]
    assert sum(row["best"] for row in rows) == 1
    for row in rows:
        pasted = rankshift.load_config(path, [*own, *row["overrides"]])
        check_settings(pasted, None)
        check_request(pasted)
        warnings.clear()
        inputs = SimpleNamespace(model=ModelFiles(folder), frozen={}, eval_data=[], image_tokens=0)
        assert f"shards {row['shards']}," in plan_memory(pasted, inputs)[-1]
        assert not (row["best"] and warnings)


def test_the_command_takes_several_counts_and_needs_only_the_models_config(small, tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text(yaml_file.dump(small().model_dump(exclude_defaults=True)))
    words = ["plan", str(path), "--gpu", "H100", "--answer-tokens", "500", "--prompt-tokens", "99"]
    words += ["--nodes", "1", "2", "steps=3"]
    lines = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False).stdout.splitlines()
    rows = [json.loads(line) for line in lines]
    expected = [(nodes, policy) for nodes in (1, 2) for policy in ("elastic", "colocated")]
    assert [(row["nodes"], row["policy"]) for row in rows] == expected
    assert rows[1]["generate_seconds"] + rows[1]["train_seconds"] == pytest.approx(
        rows[1]["step_seconds"]
    )
    text = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    (best,) = (row for row in rows if row["best"])
    assert re.search(rf"^\* +{best['nodes']} +{best['policy']} ", text, re.MULTILINE)
    pasted = yaml_file.parse(text.split("\n\n")[3], "the plan")
    assert (pasted["slurm"]["nodes"], pasted["ranks"]["policy"]) == (best["nodes"], best["policy"])
    assert "rest on the data sheet of the H100" in text


def test_requeues_hours_and_disk_are_those_worked_out_by_hand(small):
    in_one_job = rows_of(small())["colocated"]
    assert in_one_job["requeues"] == 0
    assert in_one_job["node_hours"] * 3600 == pytest.approx(100 * in_one_job["step_seconds"], 0.02)
    # Three checkpoints of 12 bytes a parameter, the model, and 12 bytes for each sampled token.
    disk_bytes = (3 * 12 + 2) * QWEN3_8B_PARAMETERS + 100 * 128 * 2000 * 12
    assert in_one_job["disk_bytes"] == pytest.approx(disk_bytes, rel=1e-3)
    minutes = round(40 * in_one_job["step_seconds"] / 60) + 5
    in_three_jobs = rows_of(small(f"slurm.time={minutes}"))["colocated"]
    assert in_three_jobs["requeues"] == 2
    assert 1 < in_three_jobs["node_hours"] / in_one_job["node_hours"] < 1.15
    with pytest.raises(InputError, match=r"needs \d+ minutes .* and slurm.time is 2\."):
        plan_of(small("slurm.time=2"))


def test_what_does_not_fit_is_named_and_the_search_goes_on_to_more_nodes(small):
    plan = plan_of(small("steps=1", model="70B"), nodes=None)
    assert plan.notes()[0].startswith("does not fit on 1 node: a trainer's GPU needs at least")
    assert sorted({each.config.slurm.nodes for each in plan.layouts}) == [2, 4, 8, 16]
    # On 8 GPUs the weights and their sum fit, but hardly the rest.
    assert plan.best.doubts == []
    with pytest.raises(InputError, match=r"no layout that was tried fits.*a rollout GPU needs"):
        plan_of(small("rollout.tensor_parallel=1", model="70B"), nodes=[8])


def test_a_cache_that_is_too_small_is_warned_of_and_cured_where_the_config_allows(small):
    def colocated(*overrides, model="Qwen3-32B"):
        config = small("steps=1", "rollout.prompts_per_step=64", *overrides, model=model)
        return rows_of(config, nodes=[2])["colocated"]

    named = colocated("rollout.tensor_parallel=1")
    chosen = colocated()
    assert "KV cache is too small to keep a GPU busy" in named["warnings"][-1]
    assert (named["tensor_parallel"], chosen["tensor_parallel"]) == (1, 2)
    assert chosen["generate_seconds"] < named["generate_seconds"]
    assert "vLLM starts only if it holds the context of 131,072" in named["warnings"][0]
    assert colocated(model="Qwen3-8B")["warnings"] == []


def test_passes_that_are_added_or_spared_change_the_time_to_train(small):
    def train_s(*overrides):
        plain = ["steps=1", "train.shards=4", "train.activation_checkpointing=false"]
        return rows_of(small(*plain, *overrides), spread=0)["colocated"]["train_seconds"]

    # A backward pass costs two forward passes, and one under an adapter.
    plain_s = train_s()
    assert train_s("train.activation_checkpointing=true") / plain_s == pytest.approx(4 / 3, 0.1)
    assert train_s("train.kl_coef=0.1") / plain_s == pytest.approx(4 / 3, 0.1)
    assert train_s("lora.rank=8") / plain_s == pytest.approx(2 / 3, 0.15)
    assert train_s("train.epochs=2") / plain_s == pytest.approx(2, 0.1)


@pytest.mark.parametrize(("shards", "sum_width", "expected"), [(1, 4, 2), (1, 8, 1), (2, 4, 1)])
def test_faster_products_count_only_for_the_passes_that_use_them(
    config_only, shards, sum_width, expected
):
    """Those are the passes of whole weights that are not reproducible."""
    shape = Shape.read(config_only("Qwen3-8B"))

    def costs(speedup):
        rates = {"product_tflops": 0.1, "training_speedup": speedup}
        estimate = Estimate(shape, find_gpu("h100").model_copy(update=rates), width=4)
        return estimate.training(TrainingSetup(shards), 2, sum_width) | estimate.generating(1, 100)

    plain, faster = costs(1), costs(2)
    gain = plain["train_completion_token"] / faster["train_completion_token"]
    assert gain == pytest.approx(expected, rel=0.01)
    assert plain["decode_row"] == faster["decode_row"]


def test_supervised_training_is_planned_without_generating(small):
    config = small("train.loss=sft", "rollout.prompts_per_step=128")
    (row,) = rows_of(config, spread=0).values()
    assert row["policy"] == "supervised"
    # Full training on H100s is known to reach a fifth to a half of the peak.
    share_of_peak = 6 * QWEN3_8B_PARAMETERS * 128 * 2100 / row["step_seconds"] / (4 * 989e12)
    assert 0.2 < share_of_peak < 0.5
    check_settings(rankshift.load_config(config, row["overrides"]), None)
    with pytest.raises(InputError, match=r"rollout\.engine has no effect under train\.loss=sft"):
        plan_of(small("train.loss=sft", "rollout.engine=vllm"))


def test_a_policy_that_cannot_be_found_is_refused(small, tmp_path):
    with pytest.raises(InputError, match=r"^ranks\.policy: .*absent\.py"):
        plan_of(small(f"ranks.policy={tmp_path}/absent.py:Mine"))


def test_a_plan_names_what_it_leaves_out(small):
    overrides = ["eval.path=test.jsonl", "rollout.drop_flat_groups=true", "tools.functions=[a:b]"]
    plan = plan_of(small("epochs=1", *overrides))
    left_out = plan.text().rpartition("They leave out")[2]
    assert all(part in left_out for part in ("evaluation", "dynamic sampling", "tools"))
    assert "the totals are for 100" in plan.notes()[-1]


def test_a_gpu_of_ones_own_comes_from_a_file_and_each_site_names_its_gpu(small, tmp_path):
    h100 = yaml_file.read(SHIPPED)["h100"]
    path = tmp_path / "gpus.yaml"
    halved = {key: value if key == "memory_gib" else value / 2 for key, value in h100.items()}
    path.write_text(yaml_file.dump({"slow": halved}))
    config = small("steps=1")
    slow_s, usual_s = (
        rows_of(config, gpu)["colocated"]["train_seconds"] for gpu in (str(path), "h100")
    )
    assert slow_s / usual_s == pytest.approx(2, rel=0.05)
    assert find_gpu(f"{path}:slow").tflops == 494.5
    for site in sites.shipped():
        slurm = SlurmConfig(site=site)
        assert find_gpu(slurm.gpu).memory_gib == slurm.gpu_memory_gib
    assert "nodes of 4 gh200" in plan_of(small("steps=1", "slurm.site=alps"), None).text()


def test_a_stored_config_from_before_that_key_opens_without_its_sites_file():
    stored = SlurmConfig().model_dump(exclude={"gpu"}) | {"site": "gone.yaml"}
    assert SlurmConfig(**stored).gpu is None


def test_the_figures_of_the_gpu_check_replace_the_estimates(small, benchmark, tmp_path):
    speed = benchmark("gpu_speed")
    size = speed.SIZES[basis.CHECKED_SIZE]
    assert (speed.SAMPLES, size.tokens) == (basis.CHECKED_SAMPLES, basis.CHECKED_TOKENS)
    assert size.settings == basis.CHECKED_MODEL

    def colocated(factor, engine):
        found = {
            "device": "NVIDIA H100",
            "size": "Qwen3-1.7B",
            "training": {"seconds": {"rankshift": 1.0 * factor}},
            "decoding": {"seconds": {"rankshift": 0.005 * factor}, "rows": 32},
            "update": {"error": "Traceback"},
        }
        (tmp_path / "check.json").write_text(json.dumps(found))
        config = small("steps=1", f"rollout.engine={engine}")
        return rows_of(config, measured=tmp_path / "check.json")["colocated"]

    for engine, generating in (("torch", 3), ("vllm", 1)):
        fast, slow = colocated(1, engine), colocated(3, engine)
        assert slow["train_seconds"] / fast["train_seconds"] == pytest.approx(3, rel=0.15)
        assert slow["generate_seconds"] / fast["generate_seconds"] == pytest.approx(
            generating, 0.01
        )
        assert "check.json, on NVIDIA H100" in slow["rests_on"]


@pytest.mark.long
def test_a_short_runs_figures_replace_the_estimates(make_config):
    overrides = ["slurm.gpus_per_node=0", "ranks={workers: 1, policy: colocated}", "rollout.lag=0"]
    config = make_config(*overrides, "rollout.ignore_eos=true", "steps=12")
    summary = rankshift.run(config)
    folder = Path(config.output)
    row = rows_of(config, None, 10, prompt_tokens=None, measured=folder)["colocated"]
    # So tiny a model is many times slower than its arithmetic. The clock is read only in the run.
    busy_s = summary["wall_seconds"] * summary["busy_fraction"]
    assert 12 * row["step_seconds"] == pytest.approx(busy_s, rel=0.35)


def test_an_evaluation_is_refused_as_a_source_of_figures(small, tmp_path):
    folder = write_run(tmp_path / "evaluation", small("eval={path: test.jsonl, only: true}"))
    folder.summary.write_text('{"steps": 0}')
    with pytest.raises(InputError, match="is an evaluation"):
        plan_of(small(), measured=folder.root)


def test_the_data_gives_the_prompts_length_and_the_steps_of_an_epoch(make_config, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text((json.dumps({"prompt": "a b c"}) + "\n") * 35)
    config = make_config(f"data.path={path}", "epochs=2")
    inputs = plan_of(config, answer_tokens=5, prompt_tokens=None).inputs
    tokenizer = AutoTokenizer.from_pretrained(inputs.folder)
    assert (inputs.steps, inputs.load.prompt_tokens) == (14, len(tokenizer.encode("a b c")))


def test_sets_count_by_their_weights_and_a_supervised_row_by_its_whole_length(
    make_config, tmp_path
):
    def rows(words, **more):
        path = tmp_path / f"{words}.jsonl"
        path.write_text(json.dumps({"prompt": "a " * words} | more) + "\n")
        return path

    def prompt_tokens(*overrides):
        config = make_config("steps=100", *overrides)
        return find_inputs(config, 1, None, None).load.prompt_tokens

    short, long = (prompt_tokens(f"data.path={rows(words)}") for words in (2, 22))
    # The weight falls from 3 to 0 as the other rises from 0 to 3.
    falling = f"a: {{path: {rows(2)}, weight: {{0: 3, 50: 0}}}}"
    rising = f"b: {{path: {rows(22)}, weight: {{0: 0, 50: 3}}}}"
    mixed = prompt_tokens("data.path=null", f"data.sets={{{falling}, {rising}}}")
    assert mixed == pytest.approx(short / 4 + 3 * long / 4, abs=1)
    # With its EOS, and less the one token that is said to be trained.
    supervised = prompt_tokens("train.loss=sft", f"data.path={rows(2, completion='a ' * 20)}")
    assert supervised == pytest.approx(long, abs=1)
    config = make_config("train.loss=sft", f"data.path={rows(2, completion='a')}")
    with pytest.raises(InputError, match="a whole row of the data has"):
        find_inputs(config, 50, None, None)


@pytest.mark.long
def test_the_tools_that_a_prompt_lists_are_counted(monkeypatch):
    monkeypatch.chdir(jobs.ROOT)
    config = rankshift.load_config(EXAMPLES / "calculator.yaml")
    # Its questions have a few words each.
    assert find_inputs(config, 8, None, None).load.prompt_tokens > 20


def test_images_count_as_tokens_or_the_plan_says_that_it_has_left_them_out(make_config, tmp_path):
    model = tiny_vision.save_model("qwen2_5_vl", tmp_path / "model")
    (tmp_path / "a.png").write_bytes(tiny_vision.png(1, 64, 64))

    def plan(row, **options):
        (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "What?"} | row) + "\n")
        overrides = [f"model.name={model}", f"data.path={tmp_path}/rows.jsonl", "data.chat=true"]
        return plan_of(make_config(*overrides), answer_tokens=5, **options)

    text = plan({}, prompt_tokens=None)
    seen = plan({"image": "a.png"}, prompt_tokens=None)
    assert seen.inputs.load.prompt_tokens > text.inputs.load.prompt_tokens + 4
    assert "the vision tower's time" in seen.text()
    assert "model.vision_tower=frozen" in plan({"image": "a.png"}, prompt_tokens=20).text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "h10"}, "Did you mean h100?"),
        ({"gpu": None}, "name a GPU"),
        ({"gpu": "cpu"}, "Set slurm.gpus_per_node=0"),
        ({"gpu": str(SHIPPED)}, "Choose one"),
        ({"gpu": str(EXAMPLES / "gsm8k.yaml")}, "each GPU's keys under its name"),
        ({"answer_tokens": 4001}, "by rollout.max_new_tokens an answer has 1 to 4000"),
        ({"answer_tokens": float("nan")}, "--answer-tokens is nan"),
        ({"prompt_tokens": 0}, "--prompt-tokens is 0"),
        ({"prompt_tokens": None}, "give --prompt-tokens"),
        ({"spread": 500}, "--spread is 500"),
        ({"nodes": [10**6]}, "over a plan's limit"),
        ({"measured": EXAMPLES / "absent.json"}, "neither a run folder nor"),
    ],
)
def test_bad_input_is_named(small, options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan_of(small(), **options)
