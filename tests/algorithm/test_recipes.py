"""What published recipes need: inner updates, dynamic sampling, evaluation, export and branches."""

import json
from itertools import groupby
from pathlib import Path

import pytest
import torch

import jobs
import rankshift
import reference
import tiny
from rankshift.commands import export

pytestmark = pytest.mark.engines
RECIPES = sorted(jobs.ROOT.glob("examples/recipes/*.yaml"))
RESIZING = (
    "ranks={policy: scripted, script: [1, 3, 2]}",
    "checkpoint={every: 1, keep: 9}",
    "steps=3",
)
TWO_BY_TWO = "rollout.prompts_per_step=8", "train={updates_per_step: 2, epochs: 2}"
CHECKED = {
    "2 x 2": (*TWO_BY_TWO, "train={dual_clip: 1.05, betas: [0.8, 0.95], eps: 1e-6, kl_coef: 0.1}"),
    "first done": (*tiny.INNER_UPDATES, "rollout.order=first_done", "reproducible=replay"),
    "batch": (*TWO_BY_TWO, "train.advantage=batch_normalized", "reproducible=true"),
    "top-p": ("rollout={top_p: 0.8, temperature: 0.7}", "train.learning_rate=0"),
    "top-k": ("rollout.top_k=5", "train.learning_rate=0"),
}
REDRAWING = "rollout={drop_flat_groups: true, max_redraws: 20}", "reproducible=true", "steps=3"


def at_a_small_size(recipe, config, folder):
    """Only its sizes and its inputs change."""
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{n} + 1?"}],
            "problem": f"{n} + 1?",
            "question": f"{n} + 1?",
        }
        | {
            "answer": "7",
            "solution": "7",
            "data_source": "math_dapo",
            "reward_model": {"ground_truth": "7"},
        }
        for n in range(5)
    ]
    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    whole = rankshift.load_config(recipe)
    template = recipe.with_suffix(".jinja")
    parts = min(2, whole.train.updates_per_step)
    return rankshift.load_config(
        whole,
        [
            *(f"output={config.output}", f"model.name={config.model.name}", f"data.path={data}"),
            *(
                f"eval.sets.{name}={{path: {data}, samples_per_prompt: 2, max_new_tokens: 4}}"
                for name in whole.eval.sets
            ),
            "rollout={prompts_per_step: 4, samples_per_prompt: 2, max_new_tokens: 6}",
            "rollout={engine: torch, tensor_parallel: 1}",
            f"train={{updates_per_step: {parts}, backend: torch}}",
            *[f"model.chat_template={template}"] * bool(whole.model.chat_template),
            *["steps=2"] * bool(whole.steps),
        ],
    )


@pytest.fixture(scope="module")
def runs(make_config, tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("recipes"), {}
    runs |= {name: make_config(*RESIZING, *case) for name, case in CHECKED.items()}
    runs |= {path.stem: at_a_small_size(path, make_config(), folder) for path in RECIPES}
    half_flat = f"rewards={tiny.REWARDS}:flat_for_half"
    redrawn = [make_config(*REDRAWING, half_flat) for _ in range(2)]
    runs["redrawn"], runs["redrawn alone"] = redrawn
    runs["all flat"] = make_config(
        *REDRAWING, "rollout.max_redraws=2", f"rewards={tiny.REWARDS}:constant"
    )
    exact = (
        "reproducible=true",
        "rollout.lag=2",
        "train={decay: cosine, decay_until: 5}",
        *TWO_BY_TWO,
    )
    runs["parent"] = make_config(*exact, "steps=6", "checkpoint={every: 1, keep: 1, keep_every: 3}")
    runs["stopped"] = make_config(*exact, "steps=3")
    start = f"checkpoint.start_from={runs['parent'].output}/checkpoints/step-000003"
    runs["branch"] = make_config(*exact, "steps=6", start)
    other = "rollout={lag: 3, prompts_per_step: 2}", "offload.subgroup_size=2048", "seed=4"
    runs["ablation"] = make_config(
        *other, "steps=5", f"checkpoint.start_from={runs['stopped'].output}"
    )
    alone = ("redrawn alone", "branch", "ablation")
    runs["output"] = jobs.run_together(3, [runs[name] for name in runs if name not in alone])

    (questions := folder / "questions.csv").write_text("question,flat\nab c,\nc é a,\n")
    greedy = f"path: {questions}, prompt_column: question, temperature: 0, max_new_tokens: 7"
    sets = f"{{greedy: {{{greedy}}}}}"
    runs["evaluated"] = make_config(
        f"eval={{path: {runs['parent'].data.path}, samples_per_prompt: 2, sets: {sets}}}"
    )
    commands = [["run", jobs.config_file(runs[name])] for name in alone]
    commands += [["reproduce", runs["first done"].output], ["reproduce", runs["branch"].output]]
    commands += [["evaluate", jobs.config_file(runs["evaluated"]), "--json"]]
    status, runs["printed"] = jobs.finish(jobs.start_commands(1, commands))
    assert status == 0, runs["printed"]
    return runs


@pytest.mark.parametrize("name", CHECKED)
def test_three_resizing_ranks_end_on_the_weights_of_a_plain_loop(runs, name):
    config = runs[name]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=1e-4)


@pytest.mark.parametrize("name", ["top-p", "top-k"])
def test_at_rate_0_the_ratio_stays_1(runs, name):
    assert max(m["sampling/sampling_logp_difference/max"] for m in jobs.metrics(runs[name])) < 1e-4


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_runs_and_names_its_source(runs, recipe):
    config = runs[recipe.stem]
    assert len(jobs.metrics(config)) == (config.steps or -(-5 * config.epochs // 4))
    assert "# Source: " in recipe.read_text()


def test_flat_groups_give_their_places_away_alike_on_1_and_3_workers(runs):
    config = runs["redrawn"]
    assert jobs.learned(config) == jobs.learned(runs["redrawn alone"])
    assert jobs.samples(config, "dropped") == jobs.samples(runs["redrawn alone"], "dropped")

    def rewards(kind):
        found = [sample["reward"] for sample in jobs.samples(config, kind)]
        return [set(found[at : at + 3]) for at in range(0, len(found), 3)]

    assert [len(each) > 1 for each in rewards("step")] == [True] * 3 * 5
    dropped = sum(line["groups_dropped"] for line in jobs.metrics(config))
    assert [len(each) for each in rewards("dropped")] == [1] * dropped != []


def test_a_reward_that_is_always_flat_gets_a_warning_and_the_run_ends(runs):
    assert [line["groups_dropped"] for line in jobs.metrics(runs["all flat"])] == [2 * 5] * 3
    assert "100% of the groups are still flat after rollout.max_redraws" in runs["output"]


def test_a_kept_checkpoint_is_exported_as_the_model_of_a_run_that_stopped_there(runs, tmp_path):
    export.export_step(Path(runs["parent"].output), 3, tmp_path / "three")
    stopped = Path(runs["stopped"].output, "model")
    for path in stopped.iterdir():
        assert (tmp_path / "three" / path.name).read_bytes() == path.read_bytes()
    with pytest.raises(rankshift.InputError, match=r"no checkpoint of step 4 \(kept: 3, 6\)"):
        export.export_step(Path(runs["parent"].output), 4, tmp_path / "four")


def test_a_branch_with_nothing_changed_ends_on_its_parents_bits(runs):
    assert jobs.learned(runs["branch"])[:2] == jobs.learned(runs["parent"])[:2]
    assert runs["printed"].count("reproduced: the weights are the same bits") == 2


def test_a_branch_may_change_the_lag_and_the_sizes_and_not_the_shape(runs, make_config):
    assert {(s["step"], s["policy_version"]) for s in jobs.samples(runs["ablation"])} == {
        (3, 1),
        (4, 1),
    }
    with pytest.raises(rankshift.InputError, match="of another shape"):
        rankshift.run(make_config(f"checkpoint.start_from={runs['stopped'].output}", model="qwen2"))


def test_steps_at_rate_0_get_a_warning(runs):
    assert "the rate has decayed to 0 by step 5, so the 1 steps after it" in runs["output"]


def test_greedy_evaluation_gives_what_transformers_generates_and_each_set_its_metrics(runs):
    config = runs["evaluated"].model_copy(
        update={"output": f"{runs['evaluated'].output}-evaluation"}
    )
    line, model = (
        json.loads(runs["printed"].splitlines()[-1]),
        reference.load_model(config.model.name),
    )
    sets = {
        name: list(each)
        for name, each in groupby(jobs.samples(config, "eval"), lambda s: s.get("set"))
    }
    assert {name: len(each) for name, each in sets.items()} == {None: 13 * 2, "greedy": 2 * 2}
    for name, key in ((None, "eval_reward"), ("greedy", "eval_greedy_reward")):
        assert line[key] == pytest.approx(sum(s["reward"] for s in sets[name]) / len(sets[name]))
    for sample in sets["greedy"]:
        ids = torch.tensor([sample["prompt_ids"]])
        expected = model.generate(ids, do_sample=False, max_new_tokens=7)[0, ids.shape[1] :]
        assert sample["completion_ids"] == expected.tolist()
    assert not Path(config.output, "model").exists()
