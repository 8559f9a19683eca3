"""Tests of the shift detector on embeddings of real BDD100K images."""

import numpy as np
import pytest

from acclimate.datasets import read_dataset
from cloud_hub.storage.taxonomy import fit_taxonomy
from edge_agent.shift.detector import ALARM_DELAY_S, ShiftDetector

TIME_ATTRIBUTE_BY_DOMAIN = {("day",): "daytime", ("night",): "night"}


@pytest.fixture(scope="module")
def embedding_splits(data_directory, embedding_model):
    """The training and the test embeddings, each by domain."""

    def compute_embeddings(file_name, image_count):
        dataset = read_dataset(data_directory / "bdd" / file_name)
        items_by_domain = {
            domain: [item for item in dataset.items if item.attributes["time"] == time_attribute]
            for domain, time_attribute in TIME_ATTRIBUTE_BY_DOMAIN.items()
        }
        return {
            domain: np.array([embedding_model(dataset.load_item(item)[0]) for item in items[:image_count]])
            for domain, items in items_by_domain.items()
        }

    return compute_embeddings("train.json", 300), compute_embeddings("test.json", 200)


def run_detector(training_embeddings, embeddings):
    """Feed each of `embeddings` for one second at 10 fps, and yield the detector after every frame."""
    detector = ShiftDetector(fit_taxonomy(None, training_embeddings, 1, ("time",), "0" * 64))
    for index in range(10 * len(embeddings)):
        detector.process_embedding(embeddings[index // 10], index / 10)
        yield detector


def test_detector_distinguishes_day_from_night_on_held_out_images(embedding_splits):
    training_embeddings, test_embeddings = embedding_splits
    for domain, embeddings in test_embeddings.items():
        assert np.mean([detector.domain == domain for detector in run_detector(training_embeddings, embeddings)]) > 0.96


def test_unknown_night_raises_alarm_and_known_day_does_not(embedding_splits):
    training_embeddings, test_embeddings = embedding_splits
    embeddings = np.concatenate([test_embeddings["day",], test_embeddings["night",][:20]])
    is_novel_by_frame = [
        (shift := detector.get_suspected_shift()) and shift.reason == "novel"
        for detector in run_detector({("day",): training_embeddings["day",]}, embeddings)
    ]
    assert 200 < is_novel_by_frame.index(True) / 10 < 200 + 4 * ALARM_DELAY_S


def test_damping_ignores_flicker_but_follows_lasting_change(embedding_splits):
    training_embeddings, _ = embedding_splits
    day, night = (training_embeddings[domain].mean(0) for domain in TIME_ATTRIBUTE_BY_DOMAIN)
    embeddings = [day, night] * 10 + [day] * 12 + [night] * 12
    domains = [detector.domain for detector in run_detector(training_embeddings, embeddings)]
    assert (len(set(domains[:60])), len(set(domains[100:200]))) == (2, 1)
    assert (domains[319], domains[-1]) == (("day",), ("night",))
