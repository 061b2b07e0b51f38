"""Pipelines are saved without code, or refused with the way that works."""

import sys

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import ctrlfast as cf
from ctrlfast._io.archive import read_tree, write_tree
from saved_models import LABELS, X

skops = pytest.importorskip("skops.io")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pipeline.ctrl"


def double(rows):
    return 2 * rows


def test_a_nested_pipeline_comes_back_with_its_names_and_outputs(path):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcdef"))
    front = make_pipeline(StandardScaler(), PCA(5))
    steps = [("front", front), ("none", "passthrough"), ("game", cf.CTRLMSP(4))]
    model = Pipeline([*steps, ("last", LogisticRegression())]).set_output(transform="pandas")
    cf.save(model.fit(frame, LABELS), path)
    loaded = cf.load(path)
    assert repr(loaded) == repr(model)
    assert loaded[:-1].transform(frame).equals(model[:-1].transform(frame))
    assert np.array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    assert np.array_equal(loaded.predict(frame), model.predict(frame))


def test_a_step_with_networks_of_your_own_loads_through_into(path):
    torch = pytest.importorskip("torch")

    def build():
        game = cf.CTRLSG(encoder=torch.nn.Linear(6, 3), epochs=1, warmup_epochs=1)
        return make_pipeline(StandardScaler(), game)

    model = build().fit(X, LABELS)
    cf.save(model, path)
    with pytest.raises(ValueError, match="inside a Pipeline"):
        cf.load(path)
    assert np.array_equal(cf.load(path, into=build()).transform(X), model.transform(X))


def test_a_step_that_holds_code_is_neither_saved_nor_loaded(path):
    step = FunctionTransformer(double)
    with pytest.raises(TypeError, match=r"double.*each ctrlfast step alone"):
        cf.save(make_pipeline(step, cf.CTRLMSP(4)).fit(X, LABELS), path)
    assert not path.exists()
    cf.save(make_pipeline(StandardScaler(), cf.CTRLMSP(4)).fit(X, LABELS), path)
    content = read_tree(path, kind="model")
    content["state"]["standardscaler"] = np.frombuffer(skops.dumps(step), np.uint8)
    write_tree(path, content, kind="model")
    with pytest.raises(ValueError, match=r"double.*only scikit-learn's own"):
        cf.load(path)


def test_only_foreign_steps_need_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "skops.io", None)
    model = make_pipeline(cf.CTRLSSP(5), cf.CTRLMSP(4)).fit(X, LABELS)
    cf.save(model, path)
    assert np.array_equal(cf.load(path).transform(X), model.transform(X))
    with pytest.raises(ImportError, match="'pipeline' extra"):
        cf.save(make_pipeline(StandardScaler(), cf.CTRLMSP(4)).fit(X, LABELS), path)
