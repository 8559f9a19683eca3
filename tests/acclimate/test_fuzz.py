"""Fuzz tests: for any mutation of a valid input, each parser returns a result or raises a one-line AcclimateError."""

import base64
import json
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from acclimate import AcclimateError
from acclimate.client import device_csv, monitor, pool_export
from acclimate.config.remote_settings import REMOTE_SETTING_KEYS, validate_changes
from acclimate.datasets import read_dataset
from acclimate.inference import weight_deltas
from acclimate.media import images
from acclimate.tasks.segment import decode_mask
from acclimate.transport import codec, crypto
from cloud_hub.settings import HubSettings
from deploy.commands.agent import parse_named_values
from edge_agent.capture.source_parser import parse_live_source_type, redact_source, validate_source_text
from edge_agent.settings import AgentSettings
from schemas import messages, topics
from schemas.api import PooledFrame
from schemas.domain import format_domain, parse_domain
from schemas.manifest import SignedManifest
from schemas.outputs import Mask
from tests.harness.recordings import encode_pillow_image, make_scene, write_video
from tests.harness.support import SPEC, make_annotation, make_expert, make_manifest, make_taxonomy

SPECIAL_CHARACTERS = "\0\n\r\t\"'\\/,;|:=#+*&![]{}.-@? \u00a0\u0663\u2028\ufeff"
SPECIAL_STRINGS = [*SPECIAL_CHARACTERS, "", "9" * 5000, "x" * 300, "..", "\\ud800"]
TEXT_FRAGMENTS = [
    *SPECIAL_STRINGS,
    "nan",
    "inf",
    "-1",
    "0",
    "1e308",
    "5e-324",
    "null",
    "true",
    "\\UFFFFFFFF",
    "*a",
    "&a ",
]
BINARY_FRAGMENTS = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff", b"\xff\x7f", b"\x01"]
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 0, -1, 1, 2**64, 10**400, 1e308, -1e308, 5e-324, float("nan"), *TEXT_FRAGMENTS])
    | st.text(),
    lambda children: (
        st.lists(children, max_size=4) | st.dictionaries(st.sampled_from(TEXT_FRAGMENTS), children, max_size=2)
    ),
    max_leaves=4,
)
IMAGE = Image.fromarray(make_scene(16, 12))
PNG = encode_pillow_image(IMAGE, "png")
MASK_PNG = encode_pillow_image(Image.new("L", (16, 12), 1), "png")
HASH = "a" * 64
COCO_LABELS = {
    "images": [{"id": 1, "file_name": f"{HASH}.png", "width": 16, "height": 12, "attributes": {"time": "day"}}],
    "annotations": [{"image_id": 1, "category_id": 7, "bbox": [0, 1, 4, 4], "iscrowd": 0}],
    "categories": [{"id": 7, "name": "car"}],
}
YOLO_FILES = {
    "data.yaml": 'path: .\ntrain: [images, "list.txt"]\nval: images\nnames:\n  0: "car"\n  1: person\n',
    "list.txt": "images/a.png\n",
    "images/a.png": PNG,
    "labels/a.txt": "0 0.5 0.5 0.2 0.2\n1 0 0 1 0 1 1\n",
}
CLASS_LIST_FILES = {"classes.txt": "car\nperson\n", "a.png": PNG, "a.txt": "1 0.5 0.5 0.2 0.2\n"}
MASK_FILES = {"classes.txt": "sky\nroad\n", "images/a.png": PNG, "masks/a.png": MASK_PNG}
DEVICE_CSV = 'name,group,tags,source.front,results.min_score,results.classes\na,g,"x, y",0,0.4,car\nb,,,,,\n'
SETTINGS_TOML = """[hub]
port = 8440
host = "localhost"
dimensions = [{name = "time", values = ["day", "night"]}]
[hub.broker]
ca = "pyproject.toml"
[agent]
sources = {main = "0"}
results.file = "r.jsonl"
privacy.masks.main = [[0, 0, 0.5, 0.5]]
"""


def splice_fragments(valid_input, fragments):
    """Return a strategy that splices 1 to 3 `fragments` into `valid_input`. A delete count of None overwrites."""

    def apply_edits(edits):
        content = valid_input
        for offset, delete_count, fragment in edits:
            end_offset = offset + (len(fragment) if delete_count is None else delete_count)
            content = content[:offset] + fragment + content[end_offset:]
        return content

    offsets = st.sampled_from(range(len(valid_input) + 1))
    delete_counts = st.sampled_from([None, 0, 1, 4, len(valid_input)])
    return st.lists(st.tuples(offsets, delete_counts, fragments), min_size=1, max_size=3).map(apply_edits)


def mutate_input(valid_input):
    """Return a strategy for small mutations of `valid_input`, which is text, bytes or a JSON value."""
    if isinstance(valid_input, str):
        return splice_fragments(valid_input, st.sampled_from(TEXT_FRAGMENTS) | st.text(max_size=3))
    if isinstance(valid_input, bytes):
        return splice_fragments(valid_input, st.sampled_from(BINARY_FRAGMENTS) | st.binary(max_size=4))
    key_paths = st.sampled_from(list(iterate_key_paths(valid_input)))
    return st.builds(replace_value, st.just(valid_input), key_paths, JSON_VALUES).map(json.dumps)


def iterate_key_paths(node, key_path=()):
    yield key_path
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from iterate_key_paths(node[key], (*key_path, key))


def replace_value(node, key_path, value):
    if not key_path:
        return value
    node_copy = node.copy()
    node_copy[key_path[0]] = replace_value(node[key_path[0]], key_path[1:], value)
    return node_copy


def mutate_one_file(files):
    return st.one_of(
        mutate_input(content).map(lambda mutated_content, name=name: files | {name: mutated_content})
        for name, content in files.items()
    )


@contextmanager
def allow_single_line_error():
    try:
        yield
    except AcclimateError as error:
        assert len(str(error).splitlines()) == 1


@contextmanager
def write_files_and_allow_error(files):
    """Yield a temporary directory that contains `files`, within `allow_single_line_error`."""
    with tempfile.TemporaryDirectory() as directory, allow_single_line_error():
        for name, content in files.items():
            path = Path(directory, name)
            path.parent.mkdir(exist_ok=True)
            serialized = content if isinstance(content, str | bytes) else json.dumps(content)
            path.write_bytes(serialized.encode() if isinstance(serialized, str) else serialized)
        yield Path(directory)


def has_only_local_paths(files):
    """Return False if a mutated path could make the reader scan files outside the temporary directory."""
    text = files.get("data.yaml", "")
    return ".." not in text and "/" not in text and "\\" not in text.replace("\\U", "").replace("\\u", "")


@pytest.mark.parametrize(
    ("task", "files"),
    [
        ("detect", {"a.json": COCO_LABELS, f"{HASH}.png": PNG}),
        ("detect", YOLO_FILES),
        ("detect", CLASS_LIST_FILES),
        ("segment", MASK_FILES),
    ],
    ids=["coco", "yolo", "class list", "masks"],
)
@given(data=st.data())
def test_dataset_reader_handles_mutated_files(task, files, data):
    with write_files_and_allow_error(data.draw(mutate_one_file(files).filter(has_only_local_paths))) as directory:
        examples = read_dataset(directory, task).iter_examples()
        assert all(training_example.jpeg.startswith(images.JPEG_MAGIC) for training_example in examples)


@pytest.mark.filterwarnings("ignore")
@given(st.one_of(mutate_input(encode_pillow_image(IMAGE, image_format, 6)) for image_format in images.IMAGE_FORMATS))
def test_image_decoder_handles_mutated_bytes(encoded_image):
    with allow_single_line_error():
        image = images.decode_image(encoded_image)
        assert images.to_bgr_frame(image) is image


@pytest.fixture(scope="module")
def encoded_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    return [
        write_video(directory / f"a.{extension}", [make_scene(16, 16)] * 3).read_bytes()
        for extension in ("mp4", "mkv", "h264")
    ]


@given(data=st.data())
def test_video_reader_handles_mutated_bytes(encoded_videos, data):
    with write_files_and_allow_error({"a.mp4": data.draw(st.one_of(map(mutate_input, encoded_videos)))}) as directory:
        assert read_dataset(directory / "a.mp4").items


@given(mutate_input(MASK_PNG))
def test_mask_decoder_handles_mutated_png(png):
    with allow_single_line_error():
        assert set(np.unique(decode_mask(Mask(names=["a", "b"], png=png), ["b"]))) <= {-1, 0}


@given(mutate_input(DEVICE_CSV) | mutate_input(DEVICE_CSV.encode()))
def test_device_csv_reader_handles_mutated_content(content):
    with write_files_and_allow_error({"a.csv": content}) as directory:
        assert device_csv.read_devices(directory / "a.csv")


@given(
    mutate_one_file(
        {"a.json": COCO_LABELS, "domains.csv": f"file,domain\n{HASH}.jpg,night/rainy\n", f"{HASH}.png": PNG}
    )
)
def test_correction_reader_handles_mutated_files(files):
    annotation = make_annotation(("car", (1, 1, 9, 9)))
    frame = PooledFrame.model_construct(sha256=HASH, width=16, height=12, domain=(), annotation=annotation)
    with write_files_and_allow_error(files) as directory:
        corrections = pool_export.read_corrections(directory, SPEC, {HASH: frame}, False)
        assert {correction.sha256 for correction in corrections} <= {HASH}


TOKEN_FIELDS = {"url": "https://127.0.0.1:8440", "ca": HASH, "name": "cam", "secret": "s"}
TOKEN_JSON = json.dumps(TOKEN_FIELDS)


def encode_token_json(text):
    return crypto.TOKEN_PREFIX + base64.urlsafe_b64encode(text.encode()).decode()


@given(
    (mutate_input(TOKEN_FIELDS) | mutate_input(TOKEN_JSON)).map(encode_token_json)
    | mutate_input(encode_token_json(TOKEN_JSON))
)
def test_token_decoder_handles_mutated_text(text):
    with allow_single_line_error():
        token = crypto.decode_token(text)
        assert crypto.decode_token(crypto.encode_token(token)) == token


@given(mutate_input(make_manifest(make_expert("day")).model_dump(mode="json")), st.binary(max_size=33))
def test_manifest_verification_handles_mutated_json(text, other_public_key):
    key = Ed25519PrivateKey.from_private_bytes(bytes(32))
    signed_manifest = SignedManifest(manifest=text, signature=key.sign(text.encode()))
    public_keys = [other_public_key, key.public_key().public_bytes_raw()]
    with allow_single_line_error():
        assert crypto.verify_manifest(signed_manifest, public_keys, "cam").device == "cam"


VALID_MESSAGES = [
    make_taxonomy({("day",): (0, 1)}),
    messages.FrameLabels(request="r", index=0, annotation=make_annotation(("car", (1, 1, 9, 9)))),
    messages.Alarm(id="a", camera="c", reason="novel", domain=("day",), signature=(1,), probe=HASH, frames=4),
    messages.DesiredState(manifest=SignedManifest(manifest="{}", signature=b"s")),
    messages.Frame(request="r", index=0),
]


@given(
    st.one_of(
        st.tuples(st.just(type(message)), mutate_input(message.model_dump(mode="json"))) for message in VALID_MESSAGES
    )
)
def test_packet_decoder_handles_mutated_json(case):
    message_type, text = case
    path = topics.TOPIC_BY_MESSAGE_TYPE[message_type].build_path("cam")
    with allow_single_line_error():
        packet = codec.Packet(path, b"", text) if message_type is messages.Frame else codec.Packet(path, text.encode())
        assert isinstance(codec.decode_packet(packet).message, message_type)


BASE_WEIGHTS = np.arange(40, dtype="<f4").tobytes()
VALID_PATCH = weight_deltas.create_delta(BASE_WEIGHTS, np.ones(40, "<f4").tobytes(), [(0, 2, 10), (80, 4, 5)])


@given(mutate_input(VALID_PATCH) | mutate_input(zlib.decompress(VALID_PATCH)).map(zlib.compress))
def test_apply_delta_handles_mutated_patch(patch):
    with allow_single_line_error():
        assert len(weight_deltas.apply_delta(BASE_WEIGHTS, patch)) == len(BASE_WEIGHTS)


@pytest.mark.parametrize("settings_type", [HubSettings, AgentSettings])
@given(text=mutate_input(SETTINGS_TOML))
@example(text=SETTINGS_TOML.replace("pyproject", "x" * 300))
def test_settings_loader_handles_mutated_toml(settings_type, text):
    with write_files_and_allow_error({"acclimate.toml": text}) as directory:
        assert isinstance(settings_type.load_settings(directory), settings_type)


@given(st.sampled_from(REMOTE_SETTING_KEYS) | mutate_input("results.classes"), JSON_VALUES | mutate_input("0,5"))
def test_validated_remote_settings_survive_json_round_trip(key, value):
    with allow_single_line_error():
        changes = validate_changes({key: value})
        assert validate_changes(json.loads(json.dumps(changes, allow_nan=False))) == changes


@given(st.lists(mutate_input("acclimate/v1/up/gate-1/#") | mutate_input("up/+/alarm"), max_size=2))
@example(["up/a+b/alarm"])
def test_monitor_builds_valid_subscriptions_from_mutated_filters(filters):
    with allow_single_line_error():
        for path in monitor.build_subscriptions(filters):
            _, owner = topics.parse_topic_path(path)
            assert owner == "+" or not set(owner) & set("+#\0")


@given(mutate_input("night/rainy") | mutate_input("(root)"))
def test_parsed_domain_survives_format_round_trip(text):
    assert parse_domain(format_domain(parse_domain(text))) == parse_domain(text)


@given(
    st.sampled_from(
        ["rtsp://admin:{}@127.0.0.1:554/a", "http://127.0.0.1/a?password={}", "a=rtspsrc user-pw={} ! appsink"]
    ),
    mutate_input("ab"),
    mutate_input("cd"),
    st.integers(0, 3),
)
def test_source_parser_never_reveals_password(template, password_prefix, password_suffix, truncated_count):
    """The source text is only parsed. No connection is opened."""
    text = template[truncated_count:].format(f"{password_prefix}s3cret{password_suffix}")
    try:
        (source,) = parse_named_values([text]).values()
        validate_source_text(source)
        displayed_text = f"{parse_live_source_type(source)} {redact_source(source)}"
    except AcclimateError as error:
        displayed_text = str(error)
    assert "s3cret" not in displayed_text and len(displayed_text.splitlines()) == 1
