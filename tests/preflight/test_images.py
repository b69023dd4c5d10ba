"""Images as people's data has them, and what is refused before step 0."""

import base64
import io
import json
import re
import shutil
import tracemalloc
from contextlib import nullcontext

import datasets
import pyarrow.parquet
import pytest
from PIL import Image

import tiny
import tiny_vision
from rankshift import InputError, load_config
from rankshift.chat.tokenizer import Tokenizer
from rankshift.config.inputs import DataConfig
from rankshift.data.dataset import Reader
from rankshift.data.images import ImageReader
from rankshift.models.files import locate
from rankshift.models.shape import Shape, trained_layout
from rankshift.preflight.check import Purpose, check_run
from rankshift.preflight.images import image_reader, settle_vision_tower
from rankshift.preflight.memory_parts import Machine
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.preflight.model import check_model
from rankshift.samples.image import images_of
from rankshift.storage.run_folder import RunFolder
from tiny_vision import Reference, png

FIRST = png(1)
SECOND = png(2, 40, 12)
URL = "data:image/png;base64," + base64.b64encode(SECOND).decode()
TEXT = {"type": "text", "text": "Which?"}
PARTS = [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, TEXT]}]
MARKED = [{"role": "user", "content": "<image><image>Which?"}]
INSIDE = [{"type": "image", "image": "a.png"}, {"type": "image_url", "image_url": {"url": URL}}]
NAMES = ["a.png", "in here/b.png"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.save_model("qwen2_vl", tmp_path_factory.mktemp("model"))


@pytest.fixture
def configure(make_config, model, tmp_path):
    (tmp_path / "in here").mkdir()
    for name, content in zip(NAMES, (FIRST, SECOND), strict=True):
        (tmp_path / name).write_bytes(content)

    def make(save, *settings):
        data = save(tmp_path / "data")
        rewards = f"rewards=[{tiny.REWARDS}:with_images]"
        return make_config(f"model.name={model}", f"data.path={data}", rewards, *settings)

    return make


def text(content):
    return lambda path: path.write_text(content) and path


def jsonl(*rows):
    return text("\n".join(map(json.dumps, rows)))


def parquet(row):
    return lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path) or path


def saved_dataset(path):
    images = [Image.open(io.BytesIO(content)) for content in (FIRST, SECOND)]
    datasets.Dataset.from_list([{"prompt": PARTS, "images": images}]).save_to_disk(path)
    return path


def read(config):
    tokenizer = Tokenizer(locate(config.model.name), config)
    reader = Reader(config.data)
    return reader.read(tokenizer.check, images=image_reader(config, tokenizer)), tokenizer


FORMS = {
    "TRL's parts": jsonl({"prompt": PARTS, "images": NAMES}),
    "TRL's plain chat": jsonl({"prompt": [{"role": "user", "content": "Which?"}], "images": NAMES}),
    "TRL's saved data set": saved_dataset,
    "verl's": parquet({"prompt": MARKED, "images": [{"bytes": FIRST}, {"bytes": SECOND}]}),
    "bytes": parquet({"prompt": PARTS, "images": [FIRST, SECOND]}),
    "inside the message": jsonl({"prompt": [{"role": "user", "content": [*INSIDE, TEXT]}]}),
    "a table": text('prompt,Images\nWhich?,"[""a.png"", ""in here/b.png""]"\n'),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_processors_prompt_and_the_same_pixels(configure, model, form):
    data, tokenizer = read(configure(FORMS[form]))
    entry = data[0]
    expected = Reference(model).ask("Which?", [FIRST, SECOND])["input_ids"][0].tolist()
    assert tokenizer.encode(entry.prompt, entry.row) == expected
    pixels = [Image.open(io.BytesIO(content)).tobytes() for content in (FIRST, SECOND)]
    assert [image.open().tobytes() for image in images_of(entry.row)] == pixels


def test_the_processors_template_counts_even_if_it_takes_only_parts(configure, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    template = (
        "{% for m in messages %}{% for part in m.content %}{% if part.type == 'image' %}"
        "<|image_pad|>{% elif part.type == 'text' %}({{ part.text }}){% endif %}"
        "{% endfor %}{% endfor %}"
    )
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    settings = (f"model.name={folder}", "data.system_prompt=Look.")
    data, tokenizer = read(configure(FORMS["TRL's plain chat"], *settings))
    prompt = tokenizer.decode(tokenizer.encode(data[0].prompt, data[0].row), skip_special=False)
    assert re.fullmatch(r"\(Look.\)(<\|image_pad\|>)+\(Which\?\)", prompt)


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def test_an_image_is_upright_and_on_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(Image.new("RGB", (30, 10)), "JPEG", exif=exif)
    clear = encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0)))
    photo, figure = ImageReader(len).with_files({"images": [sideways, clear]}, tmp_path)["images"]
    assert (photo.width, photo.height) == photo.open().size == (10, 30)
    assert figure.open().getpixel((0, 0)) == (255, 255, 255)


FRAMES = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
BAD_FILES = {
    "cannot read the image .*bad.png: No such file": lambda: None,
    "is broken": lambda: FIRST[:-200],
    "is none of PNG": lambda: b"<html>",
    "is over 16 MiB": lambda: FIRST + bytes(2**24),
    "over 50 million pixels": lambda: encoded(Image.new("1", (8000, 7000))),
    "more than 8 bits": lambda: encoded(Image.new("I;16", (8, 8))),
    "several frames": lambda: encoded(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:]),
    "aspect ratio": lambda: png(0, 900, 4),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_names_its_row(configure, tmp_path, cause):
    content = BAD_FILES[cause]()
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    rows = [{"prompt": "?", "image": name} for name in ("a.png", None, "bad.png")]
    with pytest.raises(InputError, match=f"data, line 3: .*{cause}"):
        read(configure(jsonl(*rows)))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": MARKED, "image": "a.png"}, "places for 2 images, and the row has 1"),
        ({"prompt": MARKED, "images": []}, "places for 2 images, and the row has 0"),
        ({"prompt": MARKED, "pictures": NAMES}, 'no column "images"'),
        ({"prompt": "<|image_pad|>", "image": "a.png"}, "2 times, and 1 images"),
        ({"prompt": "?", "image": "a.png", "images": NAMES}, "Keep one"),
        ({"prompt": "?", "image": "https://localhost/a.png"}, "is not fetched"),
        ({"prompt": "?", "image": "~1.png"}, "cannot read the image"),
        ({"prompt": "?", "image": "\ud800.png"}, "half of a UTF-16 pair"),
        ({"prompt": "?", "image": 7}, "must be a path"),
        ({"prompt": "?" * 490, "images": NAMES}, r"the prompt has 5\d\d tokens"),
    ],
)
def test_a_row_whose_images_do_not_fit_its_prompt_is_refused(configure, row, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read(configure(jsonl(row)))


def test_a_model_of_text_refuses_a_picture_but_not_a_containers_name(configure, tiny_model):
    name = f"model.name={tiny_model()}"
    with pytest.raises(InputError, match=r"only to SmolVLM.*vision_tower=unused"):
        read(configure(FORMS["TRL's plain chat"], name))
    assert read(configure(FORMS["TRL's plain chat"], name, "model.vision_tower=unused"))
    data, _ = read(configure(jsonl({"prompt": "?", "image": "python:3.12"}), name))
    assert data[0].row["image"] == "python:3.12"


def test_a_changed_file_is_noticed(configure, tmp_path):
    config = configure(FORMS["TRL's parts"])
    before, _ = read(config)
    (tmp_path / "a.png").write_bytes(png(3))
    assert read(config)[0].sha256 != before.sha256
    with pytest.raises(InputError, match="has changed"):
        images_of(before[0].row)[0].open()


def test_the_plan_counts_images_and_what_cannot_take_them_is_refused(configure, model):
    config = configure(FORMS["TRL's parts"])
    run = check_run(config, {}, Purpose.DRY_RUN)
    ids = Reference(model).ask("Which?", [FIRST, SECOND])["input_ids"]
    tokens = run.inputs.image_tokens
    assert (
        tokens == (ids == json.loads((model / "config.json").read_text())["image_token_id"]).sum()
    )

    def plan(config, image_tokens):
        shape = Shape.of(model, config, {}, image_tokens)
        return MemoryPlan(config, shape, Machine(2, 1, has_gpus=True))

    for part in ("activations~", "reading an image~"):
        assert plan(run.config, 200).trainer[part] > plan(run.config, tokens).trainer[part]
    with pytest.raises(InputError, match="cannot be split, since its prompts have images"):
        plan(configure(FORMS["TRL's parts"], "train.max_rank_tokens=64"), tokens)
    for setting in ("train.teacher=a/b", "rewards=[{model: a/b}]"):
        with pytest.raises(InputError, match="would not see"):
            settle_vision_tower(configure(FORMS["TRL's parts"], setting), run.inputs)
    sharded = ("model.vision_tower=trained", "train.shards=2")
    with pytest.raises(InputError, match="cannot be sharded"):
        check_model(model, configure(FORMS["TRL's parts"], *sharded))
    with pytest.raises(InputError, match="Did you mean max_pixels"):
        read(configure(FORMS["TRL's parts"], "model.image_processor_kwargs={max_pixel: 64}"))


def test_checking_keeps_no_image_in_memory(tmp_path):
    (tmp_path / "a.png").write_bytes(SECOND)

    def peak(rows):
        path = jsonl(*[{"prompt": "?", "image": "a.png"}] * rows)(tmp_path / f"{rows}.jsonl")
        tracemalloc.start()
        Reader(DataConfig(path=str(path))).read(images=ImageReader(lambda _: 1))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(600) - peak(200) < 0.1 * 400 * len(SECOND)


@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3"])
@pytest.mark.parametrize("chat", [PARTS, MARKED])
@pytest.mark.parametrize("is_sft", [True, False])
def test_a_chat_that_shows_images_is_not_trained_without_them(tmp_path, kind, chat, is_sft):
    answer = {"role": "assistant", "content": "That."}
    row = {"prompt": chat, "completion": [answer], "pictures": NAMES}
    settings = {
        "output": tmp_path / "run",
        "steps": 1,
        "model": {"name": tiny_vision.save_model(kind, tmp_path / "model")},
        "data": {"path": jsonl(row)(tmp_path / "data")},
    }
    if is_sft:
        settings["train"] = {"loss": "sft"}
    else:
        settings["rewards"] = [f"{tiny.REWARDS}:with_images"]
    with pytest.raises(InputError, match=r'line 1: .*no column "images"'):
        check_run(load_config(settings), {}, Purpose.DRY_RUN)


def test_a_model_of_text_refuses_an_image_inside_a_message(configure, tiny_model):
    with pytest.raises(InputError, match=r"line 1: .*part for an image"):
        read(configure(FORMS["inside the message"], f"model.name={tiny_model()}"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_vision.save_model("gemma3", tmp_path_factory.mktemp("gemma"))


def store_one_step(config):
    """Leave a folder as a job does, with a checkpoint that holds only its index."""
    run = check_run(config, {}, Purpose.DRY_RUN)
    folder = RunFolder(config.output)
    folder.checkpoint(1).mkdir(parents=True)
    parameters = trained_layout(run.inputs.model.folder, run.config).describe()
    index = {"step": 1, "tensors": {}, "subgroup_size": 1, "parameters": parameters}
    (folder.checkpoint(1) / "checkpoint.json").write_text(json.dumps(index))
    facts = {
        "versions": {"rankshift": ""},
        "threads": 1,
        "hardware": {"nodes": 1, "workers": 1, "device": "cpu"},
        "sha256": run.inputs.hashes | {"model": {}},
    }
    folder.write_manifest(facts, run.config)


@pytest.mark.parametrize("is_gemma", [False, True])
def test_a_resume_adds_held_out_images_only_if_its_checkpoint_still_fits(
    configure, model, gemma, tmp_path, is_gemma
):
    name = f"model.name={gemma if is_gemma else model}"
    config = configure(jsonl({"prompt": "?", "images": []}), name)
    store_one_step(config)
    held_out = FORMS["TRL's parts"](tmp_path / "held-out")
    refusal = pytest.raises(InputError, match="began without images")
    with refusal if is_gemma else nullcontext():
        check_run(load_config(config, [f"eval.path={held_out}"]), {}, Purpose.DRY_RUN)


@pytest.mark.parametrize(
    ("before", "after", "tower"), [([], NAMES, "trained"), (NAMES, [], "frozen")]
)
def test_a_branch_is_told_which_tower_fits_its_parent(configure, gemma, before, after, tower):
    name = f"model.name={gemma}"
    parent = configure(jsonl({"prompt": "?", "images": before}), name)
    store_one_step(parent)
    start = f"checkpoint.start_from={parent.output}"
    branch = configure(jsonl({"prompt": "?", "images": after}), name, start)
    with pytest.raises(InputError, match=f"Set model.vision_tower={tower}"):
        check_run(branch, {}, Purpose.DRY_RUN)
    assert check_run(load_config(branch, [f"model.vision_tower={tower}"]), {}, Purpose.DRY_RUN)


def test_the_plan_of_a_trained_tower_counts_each_image_of_a_pass(configure, model):
    def for_the_tower(prompts):
        totals = []
        for tower in ("frozen", "trained"):
            settings = (f"model.vision_tower={tower}", f"rollout.prompts_per_step={prompts}")
            config = configure(FORMS["TRL's parts"], *settings)
            shape = Shape.of(model, config, {}, image_tokens=100)
            parts = MemoryPlan(config, shape, Machine(2, 1, has_gpus=True)).trainer
            totals.append(parts["activations~"] + parts["reading an image~"])
        return totals[1] - totals[0]

    assert for_the_tower(4) == pytest.approx(4 * for_the_tower(1))


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("qwen2_vl", "max_pixels: 256", "size: {longest_edge: 512}"),
        ("qwen2_5_vl", "min_pixels: 128", "do_resize: false"),
        ("qwen3_vl", "max_pixels: 256", "merge_size: 1"),
        ("idefics3", "do_image_splitting: false", "max_image_size: {longest_edge: 32}"),
        ("idefics3", "size: {longest_edge: 64}", "do_resize: false"),
        ("gemma3", "do_normalize: false", "size: {height: 32, width: 32}"),
    ],
)
def test_a_setting_that_the_processor_cannot_use_is_named(configure, tmp_path, kind, good, bad):
    name = f"model.name={tiny_vision.save_model(kind, tmp_path / 'model')}"
    read(configure(FORMS["TRL's parts"], name, f"model.image_processor_kwargs={{{good}}}"))
    with pytest.raises(InputError, match=f"image_processor_kwargs: .*{bad.partition(':')[0]}"):
        read(configure(FORMS["TRL's parts"], name, f"model.image_processor_kwargs={{{bad}}}"))
