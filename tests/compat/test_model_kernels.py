"""`--model` selects every kernel that the patched model then asks for."""

import json

import pytest
import torch
import transformers
from models import ALL_FAMILIES, make
from support import cli, python

import convsmith
from convsmith.compat._model_layers import read_model
from convsmith.core import targets
from convsmith.core.presets import find_model
from convsmith.core.selection import Selection


def selected(folder):
    flags = {"op": (), "dtype": (), "width": (), "layout": (), "spec": ()}
    return Selection.parse(**flags, model=str(folder), read_model=read_model).specs(
        targets.host_cpu()
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ALL_FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_family_asks_for_nothing_else(family, dtype, tmp_path, kernels_run, specs_run):
    (model := make(family)).save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=dtype)
    convsmith.patch(model)
    tokens = torch.randint(1, 64, (2, 7))
    with torch.no_grad():
        output = model(tokens, use_cache=True)
        cache = {
            name: output[name] for name in ("cache_params", "past_key_values") if name in output
        }
        model(tokens[:, :1], **cache)
    assert kernels_run
    assert specs_run - {s.tuned_as for s in selected(tmp_path)} == set()


def test_a_patched_conformer_runs_with_no_compiler(tmp_path):
    config = transformers.ParakeetEncoderConfig(hidden_size=32, num_hidden_layers=1)
    config.save_pretrained(tmp_path)
    cli("build", "--model", tmp_path, "--op", "forward", "--dtype", "f32", "--out", tmp_path / "k")
    program = """
        import sys, convsmith, torch, transformers
        layer = transformers.ParakeetEncoder(transformers.AutoConfig.from_pretrained(sys.argv[1])).layers[0].conv
        print(convsmith.patch(layer), *layer(torch.ones(1, 5, 32)).shape)
    """
    env = {"CONVSMITH_JIT": "0", "CONVSMITH_ARTIFACTS": str(tmp_path / "k")}
    assert (
        python(program, tmp_path, env=env | {"CONVSMITH_CACHE": str(tmp_path / "c")})
        == "1 1 5 32\n"
    )


def test_a_config_with_an_infinity_as_transformers_saves_it(tmp_path):
    make("FalconH1").config.save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert find_model(str(tmp_path), read_model).channels == 80


@pytest.mark.parametrize(("ssm", "channels"), [({}, 1536), ({"layer": "Mamba2"}, 1792)])
def test_mamba_ssms_own_config(ssm, channels, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"d_model": 768, "n_layer": 24, "ssm_cfg": ssm})
    )
    model = find_model(str(tmp_path))
    assert (model.channels, model.width, model.silu, model.bias) == (channels, 4, True, True)
