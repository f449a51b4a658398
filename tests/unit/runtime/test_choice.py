from dataclasses import replace

import pytest

import kernwright
from kernwright import TensorSpec, ops
from kernwright.algorithms.variants import Variants
from kernwright.core.errors import NotTunedError
from kernwright.runtime.choice import choose, lenders
from kernwright.store import shipped
from kernwright.store.database import Database
from kernwright.store.similarity import Outline
from tests.examples import CPU, GPU
from tests.records import add_winner, attached, chosen, config_of, custom_layer, layer, run  # noqa: F401

SIBLING = replace(GPU, name="Sibling GPU")


def test_without_records_the_default_runs_and_no_database_is_made(home):
    choice = chosen(layer())
    assert (choice.origin, choice.config) == ("default", Variants(layer(), GPU).default)
    assert not home.exists()


def test_a_current_record_is_tuned_and_satisfies_strict():
    record = add_winner(layer(), local_size=32)
    for strict in (False, True):
        choice = chosen(layer(), strict=strict)
        assert (choice.origin, choice.config) == ("tuned", record.config)


@pytest.mark.parametrize("edits", [{"driver": "0.9"}, {"plan_hash": "0" * 16}])
def test_a_stale_record_comes_before_a_loan_but_not_in_strict_mode(edits):
    add_winner(layer(2, 16, 16, 16), local_size=256)
    record = add_winner(layer(), edits=edits, local_size=32)
    assert (chosen(layer()).origin, chosen(layer()).config) == ("stale", record.config)
    with pytest.raises(NotTunedError, match="only a stale record"):
        chosen(layer(), strict=True)


def test_an_explicit_config_comes_before_a_record():
    add_winner(layer(), local_size=32)
    choice = choose(Variants(layer(), GPU), {"local_size": 256})
    assert (choice.origin, choice.config["local_size"]) == ("explicit", 256)


def test_the_nearest_shape_lends_but_not_in_strict_mode():
    add_winner(layer(8, 16, 16, 16), local_size=256)
    near = add_winner(layer(2, 16, 16, 16), local_size=32)
    assert (chosen(layer()).origin, chosen(layer()).config) == ("borrowed", near.config)
    with pytest.raises(NotTunedError, match="no tuned record"):
        chosen(layer(), strict=True)


def test_a_single_image_borrows_from_a_batch_of_one():
    record = add_winner(layer(1, 16, 16, 16), local_size=32)
    assert chosen(layer(16, 16, 16)).config == record.config


def test_a_far_shape_only_seeds_the_search():
    record = add_winner(layer(256, 16, 16, 16), local_size=32)
    assert chosen(layer()).origin == "default"
    assert [lender.config for lender in lenders(layer(), GPU, Database())] == [record.config]


def test_lenders_are_distinct():
    config = config_of(layer(), local_size=32)
    for batch in (2, 3, 4):
        add_winner(layer(batch, 16, 16, 16), **config)
    assert [lender.config for lender in lenders(layer(), GPU, Database())] == [config]


def test_only_the_same_family_on_a_sibling_device_lends():
    add_winner(layer(), device=SIBLING, local_size=32)
    assert chosen(layer()).origin == "borrowed"
    assert chosen(layer(size=3)).origin == "default"
    assert chosen(layer(), CPU).origin == "default"
    assert chosen(layer(), replace(GPU, vendor="another")).origin == "default"


def test_a_loan_that_is_illegal_here_is_passed_over():
    add_winner(layer(), device=SIBLING, local_size=256)
    assert chosen(layer(), replace(GPU, max_local_size=128)).origin == "default"


def test_a_custom_operator_never_borrows():
    add_winner(custom_layer(), device=SIBLING, word="b")
    assert chosen(custom_layer()).origin == "default"


def test_an_empty_output_needs_no_record_in_strict_mode():
    assert chosen(layer(0, 16, 16, 16), strict=True).plan.launches == ()


@pytest.mark.parametrize(
    ("shape", "distance"),
    [((1, 8, 16, 16), 0), ((8, 16, 16), 0), ((4, 8, 16, 16), 2), ((1, 8, 16, 4), 2.5), ((), 12.5), ((0, 8, 16, 16), 0)],
)
def test_distance_counts_doublings(shape, distance):
    one, other = Outline((1, 8, 16, 16), (1, 8, 16, 16), True), Outline(shape, shape, True)
    assert one.distance(other) == other.distance(one) == distance


def test_a_view_is_far_from_its_dense_copy():
    view = kernwright.describe(ops.lrn, TensorSpec((1, 16, 16, 16), strides=(1, 1, 16, 256)))
    assert Outline.of(view.to_json()).distance(Outline.of(layer().to_json())) == 3


@pytest.fixture
def shipped_config(home, tmp_path, monkeypatch):
    record = add_winner(layer(), local_size=32)
    add_winner(custom_layer())
    run("db", "export", tmp_path / "winners" / "gpu.json", "--format", "winners")
    (home / "tuning.db").unlink()
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "winners")
    monkeypatch.delenv("KERNWRIGHT_SHIPPED")
    return record.config


def test_shipped_winners_lend_to_near_shapes_and_seed_far_ones(shipped_config):
    for problem, device in ((layer(), GPU), (layer(), SIBLING), (layer(2, 16, 16, 16), GPU)):
        assert (chosen(problem, device).origin, chosen(problem, device).config) == ("borrowed", shipped_config)
    assert chosen(layer(), CPU).origin == "default"
    assert chosen(layer(8, 16, 16, 16)).origin == "default"
    assert [lender.config for lender in lenders(layer(8, 16, 16, 16), GPU, Database())] == [shipped_config]
    assert lenders(custom_layer(), GPU, Database()) == []


def test_shipped_winners_yield_to_an_equally_near_record(shipped_config):
    own = add_winner(layer(beta=0.5), local_size=256)
    assert chosen(layer()).config == own.config


def test_shipped_winners_can_be_turned_off(shipped_config, monkeypatch):
    monkeypatch.setenv("KERNWRIGHT_SHIPPED", "0")
    assert chosen(layer()).origin == "default"


def test_shipped_winners_outlive_a_damaged_database(shipped_config, home):
    (home / "tuning.db").write_bytes(b"garbage" * 1000)
    with pytest.warns(UserWarning, match="damaged"):
        assert chosen(layer()).config == shipped_config


def test_every_file_in_the_package_loads(monkeypatch):
    monkeypatch.delenv("KERNWRIGHT_SHIPPED")
    files = [file for file in shipped.FOLDER.iterdir() if file.name.endswith(".json")]
    assert len(shipped.shipped_winners()) >= len(files)
