"""Pipelines are saved without code, or refused with the way that works."""

import pkgutil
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


STOCK_STEPS = [
    ("impute:SimpleImputer", {"add_indicator": True}),
    ("impute._iterative:IterativeImputer", {}),
    ("random_projection:SparseRandomProjection", {"n_components": 4}),
    ("random_projection:GaussianRandomProjection", {"n_components": 4}),
    ("feature_selection:SelectKBest", {"k": 4}),
    ("preprocessing:KBinsDiscretizer", {}),
    ("preprocessing:SplineTransformer", {}),
    ("cluster:FeatureAgglomeration", {"n_clusters": 4}),
    ("manifold:Isomap", {"n_neighbors": 12}),
    ("calibration:CalibratedClassifierCV", {}),
    ("ensemble:RandomForestClassifier", {"n_estimators": 2}),
    ("ensemble:HistGradientBoostingClassifier", {"max_iter": 2, "min_samples_leaf": 2}),
    ("neighbors:KNeighborsClassifier", {"algorithm": "ball_tree", "p": 1}),
    ("neural_network:MLPClassifier", {"max_iter": 2}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "options"), STOCK_STEPS, ids=[name for name, _ in STOCK_STEPS])
def test_stock_steps_that_hold_no_code_come_back(path, name, options):
    step = pkgutil.resolve_name(f"sklearn.{name}")(**options)
    steps = [step, cf.CTRLMSP(4)] if hasattr(step, "transform") else [cf.CTRLMSP(4), step]
    model = make_pipeline(*steps).fit(X, LABELS)
    cf.save(model, path)
    assert np.array_equal(cf.load(path).predict_proba(X), model.predict_proba(X))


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
