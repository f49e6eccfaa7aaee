"""Values that YAML or Hydra reads in an unexpected way, and configs that multiply."""

import pytest

from jaxlayout.cli.main import main
from jaxlayout.config import targets
from jaxlayout.config.compose import load_config, to_yaml
from jaxlayout.config.recipes import options
from jaxlayout.errors import UserError

pytestmark = pytest.mark.core


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "run.yaml").write_text(text)
        return load_config(tmp_path / "run.yaml", overrides)

    return load


def model(bare=None, flag=False, rate: float = 0.0, label: str = "", either: "str | bool" = "", **others):
    pass


@pytest.fixture
def bind(load, monkeypatch):
    monkeypatch.setattr(targets, "locate", lambda *_: model)
    return lambda text, *more: targets.bind(load(f"model:\n  _target_: m\n  {text}", *more).model, "model")


@pytest.mark.parametrize(
    "text, value, fix",
    [
        ("010", 8, "Type 10"),
        ("+0042", 34, "Type 42"),
        ("0_10", 8, "base 8"),
        ("1:30", 90, "60"),
        ("20_24", 2024, "under"),
    ],
)
def test_a_surprising_number_keeps_its_reading_with_a_warning(load, caplog, text, value, fix):
    assert load(f"\ntrain: {{steps: {text}}}").train.steps == value
    assert f"line 2: train.steps is {text}," in caplog.text and f"as {value}." in caplog.text
    assert fix in caplog.text


def test_a_folder_whose_name_is_read_as_a_number(load, caplog):
    assert (load("run_dir: 007").run_dir, load("", "run_dir=2024_001").run_dir) == ("7", "2024001")
    assert "run_dir is 007" in caplog.text and "run_dir is 2024_001" in caplog.text


@pytest.mark.parametrize(
    "text, overrides, warning",
    [
        ('flag: "false"', [], "model.flag is the text 'false', which counts as true. Type false"),
        ("flag: flase", [], "Type true or false"),
        ("bare: 'No'", [], "Type false"),
        ("flag: true", ["model.flag=off"], "model.flag is the text 'off'"),
        ("rate: 1", ["model.rate=010"], "model.rate is the text '010', not a number"),
        ("rate: '1e-3'", [], "not a number"),
        ("rate: -.5", [], "not a number"),
        ("rate: 0,003", [], "type 0.003"),
        ("bare: [0,003]", [], "model.bare has 0,003"),
        ("bare: {010: 1}", [], "a key of model.bare is 010"),
        ("bare: 'null'", [], "not null"),
        ("more: {deep: [1, 'false']}", [], "model.more.deep.1 is the text"),
        ("_args_: [1, 'false']", [], "model._args_.1 is the text"),
        ("label: no", [], "model.label takes text, but is false"),
        ("label: 1.10", [], "model.label takes text, but is 1.1"),
    ],
)
def test_an_argument_of_another_kind_than_was_meant(bind, caplog, text, overrides, warning):
    bind(text, *overrides)
    assert warning in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "label: '010'",
        "label: 'false'",
        "either: 'off'",
        "either: off",
        "flag: yes",
        "bare: relu",
        "bare: none",
    ]
    + ["bare: [0, 00, 007, 0.010, 1e-3, 10_000, 0x10, 1,2, 12:30:99]", "bare: '1.5b'"],
)
def test_what_is_plain_gets_no_warning(bind, caplog, text):
    bind(text)
    assert not caplog.text


def test_nor_do_the_built_in_recipes_or_a_stored_config(load, caplog):
    for name in options("recipe"):
        config = load_config(name, ["data.path='1:30'"] * (name in ("chat", "finetune", "shakespeare")))
        for node in ("model", "loss", "data"):
            targets.bind(getattr(config, node), node)
        targets.build(config.optimizer, "optimizer")
    load(to_yaml(load_config("shakespeare", ["data.path='1:30'", "data.eval_path='010'"])))
    assert not caplog.text


def test_a_command_warns_once(capsys):
    assert main(["plan", "+recipe=quickstart", "optimizer=sgd", "++optimizer.nesterov='false'"]) == 0
    assert capsys.readouterr().err.count("optimizer.nesterov is the text 'false'") == 1


@pytest.mark.parametrize(
    "text, overrides, message",
    [
        (
            "optimizer:\n  _target_: optax.adam\n  learning_rate: 0,003",
            [],
            "learning_rate is.*0,003.*type 0.003",
        ),
        ("optimizer: {_target_: optax.adam, learning_rate: 0,003}", [], "learning_rate is 0,003.*type 0.003"),
        ("optimizer: adamw", ["optimizer.learning_rate=0,003"], "learning_rate is 0,003.*type 0.003"),
        ("optimizer: adamw", ["optimizer.b1=9/10"], "optimizer.b1 is the text '9/10'"),
        ("optimizer: {_target_: optax.constant_schedule, value: '1'}", [], "optimizer.value is the text '1'"),
        ("train: {steps: 10,000}", [], "train.steps is 10,000.*or 10000"),
        ("train:\n  clip_norm: 0,5", [], "train.clip_norm.*type 0.5"),
        ("", ["train.steps=010"], "train.steps.*'010'.*leading zeros"),
        ("train: {steps: !!int many}", [], "Cannot read.*many"),
    ],
)
def test_text_for_a_number_names_the_key_and_the_value(load, text, overrides, message):
    with pytest.raises(UserError, match=message):
        targets.build(load(text, *overrides).optimizer, "optimizer")


def test_a_key_is_removed_whatever_its_value(load):
    removed = ["~data.eval_path", "~data.path", "~data.stride=null", "~data.length", "~train.clip_norm"]
    assert not {"eval_path", "path", "stride", "length"} & set(load("data: text", *removed).data)
    assert "mask" not in load("optimizer: adamw", "~optimizer.mask").optimizer
    with pytest.raises(UserError, match="Cannot remove 'data.eval_pth'.*Did you mean 'data.eval_path'"):
        load("data: text", "~data.eval_pth")


def ladder(rung, lines=8):
    rungs = "".join(f"  a{n + 1}: {rung(n)}\n" for n in range(lines))
    return f"model:\n  _target_: m\n  names: [a0, a1, a2, a3, a4, a5, a6, a7]\n  a0: &a0 [x]\n{rungs}"


@pytest.mark.parametrize(
    "text",
    [
        ladder(lambda n: f"${{model.a{n}}}" * 10),
        ladder(lambda n: [f"${{..a{n}}}"] * 10),
        ladder(lambda n: f"${{oc.select:model.a{n}}}" * 10),
        ladder(lambda n: f"${{model.${{.names.{n}}}}}" * 10),
        ladder(lambda n: f"${{model[a{n}]}}" * 2, 40),
        ladder(lambda n: f"&a{n + 1} {'[' * 20}*a{n}{']' * 20}"),
        ladder(lambda n: f"{'[' * 20}'${{model.a{n}}}'{']' * 20}"),
        f"a: {'x' * 100_000}\nb: {'${a}' * 1000}",
        f"a: {'${' * 2000}b{'}' * 2000}",
    ],
    ids=range(9),
)
def test_what_multiplies_is_refused(load, text):
    with pytest.raises(UserError, match="past the limits"):
        load(text)


def test_references_that_lead_back_to_themselves(load):
    with pytest.raises(UserError, match="Cannot resolve|past the limits"):
        load("a: ['${b}']\nb: ['${a}']")


def test_what_multiplies_on_the_command_line():
    with pytest.raises(UserError, match="past the limits"):
        load_config(overrides=["+a0=x", *(f"+a{n + 1}='" + f"${{a{n}}}" * 10 + "'" for n in range(8))])
    with pytest.raises(UserError, match="32 levels"):
        load_config(overrides=["+" + "a." * 999 + "a=1"])


def test_references_within_the_limits_resolve(load):
    config = load(ladder(lambda n: [f"${{model.${{model.names.{n}}}}}"] * 3, 2))
    assert config.model["a2"] == [[["x"]] * 3] * 3
    merges = "".join(f"  b{n + 1}: &b{n + 1} {{<<: *b{n}}}\n" for n in range(40))
    assert load(f"model:\n  _target_: m\n  b0: &b0 {{x: 1}}\n{merges}").model["b40"] == {"x": 1}


def test_a_recipe_that_many_build_on_is_read_once(load, tmp_path):
    (tmp_path / "r0.yaml").write_text("train: {steps: 7}")
    for n in range(8):
        (tmp_path / f"r{n + 1}.yaml").write_text(f"defaults: {[f'r{n}'] * 10}")
    assert load("defaults: [r8]").train.steps == 7
