"""Files as people save them."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep import ConfigError, load_config
from lockstep.config import accelerate, deepspeed, deepspeed_keys, fsdp
from lockstep.config.options import OPTIONS

JSON = '{\n  "zero_optimization": {"stage": 3, "reduce_bucket_size": 5e8},\n  "bf16": {"enabled": true}\n}\n'
YAML = "# Größe\ndistributed_type: DEEPSPEED\nmixed_precision: bf16\ndeepspeed_config:\n  zero_stage: 3\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.json"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(str(tmp_path / name))

    return read


@pytest.mark.parametrize("text", [JSON, YAML], ids=["json", "yaml"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
def test_encoding_line_ends_and_extension_do_not_matter(read, text, newline):
    clean = read(text)
    assert (clean.zero_stage, clean.mixed_precision) == (3, "bf16")
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        for name in ("a.json", "a.YML", "a.json.txt", "plain"):
            assert read(text.replace("\n", newline).encode(encoding), name) == clean


@pytest.mark.parametrize(
    "text",
    [
        "// ZeRO-3\n" + JSON.replace("},\n", '}, // not "this"\n'),
        "/* two\nlines */" + JSON.replace("3,", "3, # stage\n"),
        JSON.replace("true}", "true,}, /* end */"),
        JSON.replace("  ", "\t"),
        JSON.replace("  ", "\xa0\xa0"),
        JSON.replace("{\n", '{"_comment": "a // b, ] # c", "_comment": "again",'),
        JSON.replace('"', "'"),
    ],
)
def test_json_may_have_comments_and_trailing_commas(read, text):
    assert read(text) == read(JSON)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSON.replace("},\n", "}\n"), "line 3, column 3: not valid JSON: Expecting ','"),
        (JSON.replace("true", "True"), "line 3, column 23: not valid JSON.*True"),
        (JSON[:-2], "line 4.*the end of the file"),
        (JSON.replace('"bf16"', '"zero_optimization"'), "line 3: duplicate key 'zero_optimization'"),
        (YAML + "mixed_precision: fp16\n", "line 6: duplicate key 'mixed_precision', also on line 3"),
        (YAML + "  zero_stage: 2\n", "line 6: duplicate key 'zero_stage'"),
        (YAML.replace("  ", "\t"), "line 5.*Indent with spaces"),
        (YAML + "---\n" + YAML, "line 6.*single document"),
        ("seed: !!python/name:math.pi", "line 1.*not valid YAML"),
        ("- ddp\n", "line 1: expected keys and values.*a list"),
        ("# nothing\n", "the file is empty"),
        (b"PK\x03\x04 an archive", "line 1: found the control character"),
        (YAML.encode("utf-16")[:-1], "not valid utf-16"),
        ('{"name": "x"}', "None of the keys"),
    ],
)
def test_a_broken_file_is_refused_with_file_line_and_cause(read, content, message):
    with pytest.raises(ConfigError, match=f"file.json: .*{message}"):
        read(content)


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
HOSTILE = {
    "large": (JSON + " " * 2**21, "too large"),
    "many values": ("a: [" + "1," * 400_000 + "]", "too large"),
    "aliases": (ALIASES, "too large"),
    "an alias of itself": ("a: &a [*a]", "too large"),
    "deep JSON": ('{"a":' * 100_000 + "1" + "}" * 100_000, "nested too deeply"),
    "fairly deep JSON": ('{"a":' * 50 + "1" + "}" * 50, "nested too deeply"),
    "deep YAML": ("a: " + "[" * 500_000, "nested too deeply"),
    "a long number": ('{"seed": ' + "9" * 100_000 + "}", "can't be read"),
    "open comments": ('{"a": 1 ' + "/* " * 300_000, "not valid JSON"),
    "open strings": ('{"a": "' + '\\"' * 400_000, "not valid JSON"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_an_oversized_or_deep_file_is_refused_quickly(read, name):
    content, message = HOSTILE[name]
    start = time.process_time()
    with pytest.raises(ConfigError, match=message):
        read(content)
    assert time.process_time() - start < 5


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(ConfigError, match=r"no config file at .*absent\.yaml"):
        load_config("absent.yaml")
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)


ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2,
    0.5,
    1e400,
    10**400,
    "",
    "auto",
    "x",
    [],
    [1],
    {},
    {"x": 1},
    {1: []},
]
PLACES = [
    *(("type", "ddp", key) for key in OPTIONS),
    *(("distributed_type", kind, key) for kind in ("FSDP", "DEEPSPEED") for key in accelerate.KEYS),
    *(
        ("zero_optimization", {"stage": 3}, key)
        for key in (*deepspeed_keys.TOP_LEVEL, *deepspeed.PLUGIN_KEYS)
    ),
]
INNER_KEYS = {
    "zero_optimization": deepspeed_keys.ZERO_LEVEL,
    "fsdp_config": fsdp.KEYS,
    "fp16": ["enabled", "loss_scale", "initial_scale_power", "hysteresis", "min_loss_scale"],
    "optimizer": ["type", "params"],
    "scheduler": ["type", "params"],
}


def loads_or_is_refused(spec):
    try:
        return bool(load_config(spec).fingerprint())
    except ConfigError as error:
        return bool(str(error))


def test_a_value_of_any_type_under_any_key_loads_or_raises_a_config_error():
    for value in ODD_VALUES:
        for marker, kind, key in PLACES:
            assert loads_or_is_refused({marker: kind, key: value})
        for block, keys in INNER_KEYS.items():
            assert all(loads_or_is_refused({block: {key: value}}) for key in keys)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([JSON, YAML]), st.integers(0, 100), st.integers(0, 5), st.binary(max_size=4))
def test_damage_anywhere_in_a_file_loads_or_raises_a_config_error(tmp_path_factory, text, at, lost, added):
    file = tmp_path_factory.getbasetemp() / "damaged"
    file.write_bytes(text.encode()[:at] + added + text.encode()[at + lost :])
    assert loads_or_is_refused(file)
