"""However sequences are packed, a patched layer keeps them apart, or refuses."""

import pytest
import torch
from models import ALL_FAMILIES, make
from transformers.models.inkling2.modeling_inkling2 import Inkling2DynamicShortConvolution

import convsmith
from convsmith.compat import _transformers

LENGTHS = [5, 1, 4]
OFFSETS = torch.tensor([0, 5, 6, 10], dtype=torch.int32)
PACKINGS = {
    "seq_idx": torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))[None].int(),
    "cu_seqlens": OFFSETS,
    "cu_seq_lens_q": OFFSETS,
    "position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None],
}


@pytest.mark.parametrize("keyword", PACKINGS)
def test_inklings_dynamic_convolution(keyword):
    layer = Inkling2DynamicShortConvolution(8, 8, 1, 4, 0, 0)
    torch.nn.init.normal_(layer.static_weight)
    x = torch.randn(1, 10, 8)
    want = torch.cat([layer(each, each) for each in x.split(LENGTHS, 1)], 1)
    convsmith.patch(layer)
    torch.testing.assert_close(layer(x, x, **{keyword: PACKINGS[keyword]}), want)
    with pytest.raises(convsmith.Error, match="seq_ids"):
        layer(x, x, seq_ids=PACKINGS["seq_idx"])


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_convolution_that_hears_of_the_packing(family, monkeypatch):
    """Each call's result is compared with that of its sequences alone."""
    model, checked = make(family), []

    def checking(route):
        def call(slot, x, weight, *rest, **keywords):
            y = route(slot, x, weight, *rest, **keywords)
            if any(keywords.get(name) is not None for name in PACKINGS) and route is whole:
                plain = {name: v for name, v in keywords.items() if name not in PACKINGS}
                alone = [route(slot, each, weight, *rest, **plain) for each in x.split(LENGTHS, 2)]
                assert torch.equal(y, torch.cat(alone, 2))
                checked.append(keyword)
            return y

        return call

    whole = _transformers._ROUTES["causal_conv1d_fn"]
    monkeypatch.setitem(_transformers._ROUTES, "causal_conv1d_fn", checking(whole))
    convsmith.patch(model)
    for keyword, value in PACKINGS.items():
        try:
            with torch.no_grad():
                model(torch.randint(1, 64, (1, 10)), use_cache=False, **{keyword: value})
        except (convsmith.Error, ValueError) as error:
            checked.append(str(error))
    assert all(each in PACKINGS or "apart" in each for each in checked)
    # These models hand no keyword down to their layers.
    assert bool(checked) != (family in ("Mamba", "FalconMamba", "Jamba", "Inkling"))
