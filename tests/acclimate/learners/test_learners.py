"""Tests of table reading, feature standardization, and the device and hub sides of the learners."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate.errors import AcclimateError
from acclimate.learners import create_learner, predict, tables
from acclimate.learners.base import unpack_floats
from acclimate.learners.standardization import MAX_ROW_COUNT_RATIO, build_feature_schema, summarize_table
from acclimate.learners.tables import Table, TableOptions
from schemas.federation import DataSummary, FeatureSchema, JobPlan, Learned

CANONICAL_CSV = "width,depth,kind\n1.5,-2,cat\n1234.25,0.5,dog\n"


def make_learner(name, **options):
    return create_learner(JobPlan(learner=name, options=options, budget=1))


def write_csv(tmp_path, text):
    (path := tmp_path / "rows.csv").write_text(text, encoding="utf-8", newline="")
    return path


@pytest.mark.parametrize("label", ["kind", None])
@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        "width;depth;kind\r\n1,5;-2;cat\r\n1.234,25;0,5;dog\r\n",
        'Kind,DEPTH,Width\ncat,\u22122,1.5\ndog,5e-1,"1,234.25"\n',
        "\ufeffPets, March\n\nwidth,depth,kind\n,,\n1.5,-2,cat\n\n1234.25,.5,dog\n",
        "\twidth\tdepth\tkind\n0\t1,5\t-2\tcat\n1\t1 234,25\t0,5\tdog\n",
    ],
)
def test_read_returns_same_table_for_all_csv_dialects(tmp_path, text, label):
    table = tables.read(write_csv(tmp_path, text), TableOptions(ignore=() if label else ("Kind",)), label)
    assert dict(zip(table.features, table.values.T.tolist(), strict=True)) == {
        "width": [1.5, 1234.25],
        "depth": [-2, 0.5],
    }
    assert table.labels == (["cat", "dog"] if label else [])


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("a,kind\n1,x\nn/a,y\n", "line 3: 'n/a' under 'a' is not a number"),
        ("a,kind\n1,x\n,y\n", "line 3: '' under 'a' is not a number"),
        ("a,kind\nnan,x\n", "is not a number"),
        ("a,kind\n1e999,x\n", "too large"),
        ("a;kind\n1,234;x\n", "can be read two ways"),
        ("a;kind\n1,5;x\n2,5;x\n0.5;y\n", "line 4: '0.5' under 'a' has another decimal mark"),
        ("a,kind\n1,\n", "line 2: kind is empty"),
        ("a,b\n1,2\n", "no header row with a column called kind"),
        ("a,kind\n", "no rows"),
        ("kind\nx\n", "0 feature columns"),
    ],
)
def test_read_rejects_invalid_table_with_reason(tmp_path, text, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        tables.read(write_csv(tmp_path, text), TableOptions(), "kind")


@pytest.mark.parametrize(("decimal_mark", "expected_value"), [(",", 1.234), (".", 1234)])
def test_decimal_option_resolves_ambiguous_numbers(tmp_path, decimal_mark, expected_value):
    table = tables.read(write_csv(tmp_path, "a;kind\n1,234;x\n"), TableOptions(decimal=decimal_mark), "kind")
    assert table.values.tolist() == [[expected_value]]


@pytest.mark.parametrize(
    ("learner_name", "options", "expected_error"),
    [
        ("forest", {}, "unknown learner"),
        ("svm", {}, "label: Field required"),
        ("kmeans", {"k": 3}, "k: Extra"),
        ("adapter", {"layers": [{"shape": [4096, 4096]}]}, "over the limit"),
    ],
)
def test_create_learner_reports_invalid_options(learner_name, options, expected_error):
    with pytest.raises(AcclimateError, match=expected_error):
        make_learner(learner_name, **options)


@given(st.integers(0, 99), st.lists(st.integers(50, 50 * MAX_ROW_COUNT_RATIO), min_size=1, max_size=5))
def test_feature_schema_matches_pooled_rows_when_row_counts_are_within_limit(seed, row_counts):
    rng = np.random.default_rng(seed)
    shards = [rng.normal([5 + rng.random(), -300], [1, 20], (row_count, 2)) for row_count in row_counts]
    device_tables = [
        Table(("b", "a"), shard[:, ::-1]) if index % 2 else Table(("a", "b"), shard)
        for index, shard in enumerate(shards)
    ]
    feature_schema = build_feature_schema([summarize_table(table) for table in device_tables])
    assert feature_schema.means == pytest.approx(np.concatenate(shards).mean(0))
    assert feature_schema.spreads == pytest.approx(np.concatenate(shards).std(0))


@given(st.floats(-1e30, 1e30), st.floats(0, 1e30), st.integers(1, 10**12))
def test_feature_schema_tolerates_one_false_summary_of_three(mean, std, row_count):
    correct_summary = DataSummary(rows=100, features=("a",), means=(10,), spreads=(2,))
    false_summary = DataSummary(rows=row_count, features=("a",), means=(mean,), spreads=(std,))
    feature_schema = build_feature_schema([correct_summary, correct_summary, false_summary])
    assert abs(feature_schema.means[0] - 10) < 6
    assert 1 < feature_schema.spreads[0] < 8


def test_feature_schema_merges_classes_case_insensitively():
    device_labels = ["Cat", "dog"], ["CAT", "owl"], ["Cat", "Cat"]
    device_tables = [Table(("a",), np.ones((2, 1)), labels) for labels in device_labels]
    feature_schema = build_feature_schema([summarize_table(table) for table in device_tables])
    assert (feature_schema.classes, feature_schema.spreads) == (("Cat", "dog", "owl"), (1,))


def test_exported_svm_predicts_from_unstandardized_rows():
    rng = np.random.default_rng(0)
    svm = make_learner("svm", label="kind")
    ground_truth = rng.integers(3, size=300)
    values = (np.eye(3)[ground_truth] + rng.normal(0, 0.1, (300, 3))) * [1, 1000, 0.001] + 50
    table = Table(("x", "y", "z"), values, ["abc"[class_index] for class_index in ground_truth])
    feature_schema = svm.build_feature_schema([svm.summarize_table(table)])
    model = svm.create_trainer(table, feature_schema)(svm.initialize_model(feature_schema, rng), 100, rng)
    model_json = svm.export_model(model, feature_schema, {}).model_dump_json(exclude_defaults=True)
    assert predict(Learned.model_validate_json(model_json), Table(("z", "y", "x"), values[:, ::-1])) == table.labels
    assert svm.create_scorer(table, feature_schema)(model) == 1


@given(st.integers(0, 99), st.integers(1, 70), st.sampled_from(["svm", "kmeans"]))
def test_trainer_update_never_exceeds_max_norm(seed, step_count, learner_name):
    rng = np.random.default_rng(seed)
    learner = make_learner(learner_name, **({"label": "kind"} if learner_name == "svm" else {}))
    features = tuple(f"f{index}" for index in range(30))
    feature_schema = FeatureSchema(features=features, means=(0,) * 30, spreads=(1,) * 30, classes=("a", "b"))
    table = Table(features, 100 * rng.standard_cauchy((20, 30)), ["a", "b"] * 10)
    train_model = learner.create_trainer(table, feature_schema)
    update = train_model(learner.initialize_model(feature_schema, rng), step_count, rng)
    delta = learner.decode_update(update, feature_schema)[0]
    assert 0 < np.linalg.norm(delta) <= learner.compute_max_update_norm(feature_schema, step_count)


def test_adapter_update_decodes_to_product_of_factors():
    rng = np.random.default_rng(0)
    adapter = make_learner("adapter", rank=2, layers=[{"shape": [4, 3, 3, 3]}, {"shape": [5, 4], "bias": False}])
    segments = [rng.normal(size=shape) for shape in [(4, 2), (2, 27), 4, (5, 2), (2, 4)]]
    delta, _ = adapter.decode_update(np.concatenate([segment.ravel() for segment in segments]), FeatureSchema())
    exported_delta = unpack_floats(adapter.export_model(delta, FeatureSchema(), {}).change)
    (conv_weight, conv_bias), (dense_weight, dense_bias) = adapter.split_model(exported_delta)
    assert conv_weight == pytest.approx((segments[0] @ segments[1]).reshape(4, 3, 3, 3))
    assert conv_bias == pytest.approx(segments[2])
    assert dense_weight == pytest.approx(segments[3] @ segments[4])
    assert not dense_bias.size
