"""A fit that starts from a trained model, on a source with categories or gaps that are new."""

import warnings

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError, Predictor, from_config
from tests.helpers import ckb

EFFECTS = {"a": 0, "b": 0.5, "c": -0.5, "new1": 4, "new2": -4}
OLD = ["a", "b", "c"]
NEW = [*OLD, "new1", "new2", "new1", "new2"]


def sales(products, seed, rows=300):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"product": random.choice(products, rows), "x": random.normal(size=rows)})
    is_sold = table.x + table["product"].map(EFFECTS) > 0
    return table.round(3).assign(label=np.where(is_sold, "yes", "no"))


def fit(source, target, *configs, **settings):
    trainer = {"enable_progress_bar": False, "enable_model_summary": False, "max_steps": 60}
    settings.update(pictures=False, seed_everything=0, trainer=trainer)
    return from_config(*configs, source=source, target=target, **settings).fit()


@pytest.fixture
def deployed():
    """Return the checkpoint of a model that knows only the old products."""
    return fit(sales(OLD, 0), sales(OLD, 1), positive_class="no").folder / "last.ckpt"


def test_new_categories_are_learnt_as_in_a_fresh_fit(deployed):
    source, target = sales(NEW, 2), sales(NEW, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = fit(source, target, init_from=deployed)
    assert not [warning for warning in caught if "category" in str(warning.message)]
    assert not [message for message in run.data.warnings if "category" in message]

    predictor = Predictor.load(run.folder / "last.ckpt")
    predictions = predictor.predict(target).predictions
    assert predictions == fit(source, target).model.predict(target).predictions
    assert predictor.decision.positive_class == "no"

    earlier = Predictor.load(deployed).predict(target).predictions
    scores = run.summary["scores"]
    assert scores["test/accuracy"] > 0.9
    assert (target.label == earlier).mean() < 0.8
    assert run.summary["previous"]["changed"] == (np.array(earlier) != predictions).sum()


def test_new_gaps_and_classes_are_learnt_and_the_old_classes_keep_their_places(deployed):
    source, target = sales(OLD, 2), sales(OLD, 3)
    for table in (source, target):
        table.loc[:99, ["x", "label"]] = [np.nan, "lost"]
    run = fit(source, target, init_from=deployed)
    assert run.model.predictor.classes == ["no", "yes", "lost"]
    assert "x missing" in run.model.schema.columns
    assert run.summary["scores"]["test/accuracy"] > 0.9


def test_a_saved_predictor_keeps_its_label_column_and_its_codes():
    def coded(products, seed):
        table = sales(products, seed).rename(columns={"label": "sold"})
        return table.assign(product=table["product"].map(list(EFFECTS).index))

    reading = {"label_column": "sold", "categorical_columns": "product"}
    fit(coded(OLD, 0), coded(OLD, 1), data=reading).model.predictor.save("saved.ckpt")
    run = fit(coded(NEW, 2), coded(NEW, 3), init_from="saved.ckpt")
    assert "product=4" in run.model.schema.columns


def test_a_network_with_a_new_encoding_can_be_exported_and_trained_on():
    start = fit(sales(OLD, 0), sales(OLD, 1), "method/source_only").folder / "last.ckpt"
    again = fit(sales(NEW, 2), sales(NEW, 3), init_from=start).folder / "last.ckpt"
    ckb("export", "--ckpt_path", again, "--output", "model.pt2")
    run = fit(sales(NEW, 4), sales(NEW, 5), "method/source_only", init_from=again)
    assert run.summary["scores"]["test/accuracy"] > 0.85


def test_a_regression_learns_new_categories():
    def prices(products, seed):
        table = sales(products, seed)
        return table.assign(label=np.sin(table.x) + table["product"].map(EFFECTS))

    start = fit(prices(OLD, 0), prices(OLD, 1), "regression").folder / "last.ckpt"
    target = prices(NEW, 3)
    scores = fit(prices(NEW, 2), target, init_from=start).summary["scores"]
    earlier = Predictor.load(start).predict(target).predictions[:, 0].numpy()
    assert scores["test/mae"] < 0.5 < abs(earlier - target.label).mean()


def test_rows_that_were_trained_on_or_suggested_are_still_recognised():
    target = sales(NEW, 3).drop_duplicates().reset_index(drop=True)
    target.to_csv("target.csv", index=False)
    first_labels = {"target_labels": target.label[:10].to_dict()}
    start = fit(sales(OLD, 0), "target.csv", data=first_labels).folder / "last.ckpt"
    ckb("suggest", "--ckpt_path", start, "--count", 20, "--output", "few.csv")
    few = pd.read_csv("few.csv")
    few.assign(label=target.label[few.item].to_numpy()).to_csv("few.csv", index=False)

    target[::-1].to_csv("target.csv", index=False)
    run = fit(sales(NEW, 2), "target.csv", init_from=start, data={"target_labels": "few.csv"})
    expected = {len(target) - 1 - row for row in [*range(10), *few.item]}
    assert set(run.data.trained_rows()) == expected


def test_a_network_that_trains_on_refuses_many_rows_of_new_categories(deployed):
    with pytest.raises(InputError, match=r"'product'.*'new1', 'new2'.*init_from"):
        fit(sales(NEW, 2), sales(NEW, 3), "method/source_only", init_from=deployed)


@pytest.mark.parametrize("n_rows", [5, 300], ids=["few rows", "the only category"])
def test_a_network_that_trains_on_takes_a_new_category_that_cannot_matter(deployed, n_rows):
    source = sales(OLD, 2)
    source.loc[: n_rows - 1, "product"] = "new1"
    with pytest.warns(UserWarning, match="'product' has a category that the model lacks"):
        fit(source, sales(OLD, 3), "method/source_only", init_from=deployed)


def test_new_categories_beside_a_text_are_learnt():
    from tests.networks.test_texts import local_encoder

    def reviews(products, seed):
        return sales(products, seed).assign(text="the film was good" + " good" * seed)

    local_encoder()
    settings = {"data": {"text_column": "text"}, "model": {"backbone": "local/bert"}}
    start = fit(reviews(OLD, 0), reviews(OLD, 1), **settings).folder / "last.ckpt"
    target = reviews(NEW, 3)
    run = fit(reviews(NEW, 2), target, init_from=start)
    predictions = Predictor.load(run.folder / "last.ckpt").predict(target).predictions
    assert (target.label == predictions).mean() > 0.9
