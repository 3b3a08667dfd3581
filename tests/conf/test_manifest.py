import pytest

from spanbench.errors import InputError
from spanbench.models.reference import resolve_reference

SOURCE = '[sources.default]\nfile = "m.onnx"\n'


def read(tmp_path, text):
    path = tmp_path / "sub folder" / "mine.toml"
    path.parent.mkdir()
    path.write_text(text)
    return resolve_reference(str(path))


def test_paths_count_from_the_manifest_and_it_is_named_after_its_file(tmp_path):
    manifest = read(tmp_path, SOURCE + '[sources.pytorch]\nfactory = "m.py:make"')
    assert manifest.name == "mine"
    assert manifest.source_for("onnxruntime").file == str(tmp_path / "sub folder/m.onnx")
    assert manifest.source_for("pytorch").factory == str(tmp_path / "sub folder/m.py:make")


def test_a_manifest_can_change_one_thing_about_a_built_in_model(tmp_path):
    manifest = read(tmp_path, 'base = "resnet50"\n[preprocess]\nrecipe = "mlperf-pytorch"')
    assert manifest.preprocess.recipe == "mlperf-pytorch"
    assert manifest.source_for("pytorch").hub == "microsoft/resnet-50"
    assert manifest.conf_name == "resnet50"


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ("label_ofset = 1\n" + SOURCE, ["'label_ofset'", "'label_offset'"]),
        (SOURCE.replace("sources", "source"), ["'source'", "'sources'"]),
        (SOURCE + "label_offset = 1", ["label_offset", "above", "[table]"]),
        (SOURCE + 'dataset = "digits"', ["dataset", "above", "[table]"]),
        ('label_offset = "1"\n' + SOURCE, ["label_offset", "integer", "'1'"]),
        ('inputs = ["x:3"]\n' + SOURCE, ["inputs", "'x:3'", "NAME:SHAPE:DTYPE"]),
        ("inputs = 3\n" + SOURCE, ["inputs", "list"]),
        ("trust_code = true\n" + SOURCE, ["'trust_code'"]),
        (SOURCE + "[settings]\nthreads = 3", ["'settings'"]),
        (SOURCE + 'sha256 = "abc"', ["sources.default", "sha256", "64"]),
        ("[sources.default]", ["sources.default", "file", "factory"]),
        ('[sources.default]\ndefinition = "resnet"', ["'resnet50'"]),
        ('base = "resnet"', ["base", "'resnet'", "'resnet50'"]),
        (SOURCE + "[generation]\nbeams = 2", ["'beams'", "'num_beams'"]),
        (SOURCE + '[generation]\nprompt = "Sum up:"', ["generation", "prompt", "{input}"]),
        (SOURCE + '[detection]\noutputs = ["boxes"]', ["detection", "outputs", "logits"]),
        (SOURCE + '[detection]\noutputs = ["boxes", "labels", "scores"]', ["box_order"]),
        (SOURCE + '[detection]\nbox_order = "xywh"', ["detection.box_order", "'cxcywh'"]),
        ("", ["sources", "required"]),
        ("name = ", ["TOML"]),
    ],
)
def test_a_wrong_manifest_gets_the_field_and_the_fix(tmp_path, text, facts):
    with pytest.raises(InputError, match=r"mine\.toml") as error:
        read(tmp_path, text)
    problem = str(error.value).partition("mine.toml")[2]
    assert [fact for fact in facts if fact not in problem] == []
