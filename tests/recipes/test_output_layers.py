"""`MuonAdamW` finds a model's output layers, or asks."""

import copy
import functools
import inspect
import random

import networks
import pytest
import torch
from networks import mlp
from test_muon_adamw import LLAMA, built, in_muon
from torch import nn

from fusestep import MuonAdamW

MODELS = [name for name, x in vars(networks).items() if hasattr(x, "outputs")]


@functools.cache
def without_source():
    """As if they were typed into an interpreter."""
    exec(inspect.getsource(networks), scope := {})
    return scope


def outputs(optimizer):
    names = (x for x, choice in optimizer.choices.items() if choice.reason == "output head")
    return {x.removesuffix(".weight") for x in names}


def hidden(model):
    """Every matrix but the embedding and the outputs."""
    others = {"tokens", *model.outputs.split()}
    matrices = (name for name, x in model.named_parameters() if x.dim() > 1)
    return {x for x in matrices if x.removesuffix(".weight") not in others}


@pytest.mark.parametrize("name", MODELS)
def test_forward_shows_them(name):
    optimizer = MuonAdamW(model := getattr(networks, name)())
    assert outputs(optimizer) == set(model.outputs.split())
    assert in_muon(optimizer) == hidden(model)


ASKED = ["OneBlock", "FirstIsLast", "Dueling", "Tasks", "UNet", "TwoResults", "Bare"]


# Only the source can tell two adversaries with such names from an encoder and its decoder.
@pytest.mark.parametrize("name", [x for x in MODELS if x not in (*ASKED, "Adversaries")])
def test_without_source_order_widths_and_names_show_them(name):
    model = without_source()[name]()
    assert in_muon(MuonAdamW(model)) == hidden(model)


@pytest.mark.parametrize("name", ASKED)
def test_in_doubt_it_asks_and_either_argument_settles_it(name):
    model = without_source()[name]()
    with pytest.raises(ValueError, match=r"cannot tell which .*adamw=.*muon=") as refusal:
        MuonAdamW(model)
    candidates = set(str(refusal.value).split("'")[1::2])
    heads = candidates - hidden(model)
    optimizer = MuonAdamW(model, adamw=heads) if heads else MuonAdamW(model, muon=candidates)
    assert in_muon(optimizer) == hidden(model)


def test_a_layer_that_no_method_uses_is_in_doubt_unless_it_is_frozen():
    model = networks.Numbered()
    model.extra = nn.Linear(8, 8)
    with pytest.raises(ValueError, match=r"output layers: \['extra.weight'\]"):
        MuonAdamW(model, adamw="fc1.*")
    model.extra.requires_grad_(False)
    assert "extra.weight" not in in_muon(MuonAdamW(model))


def test_layers_that_are_picked_in_an_unknown_way_are_in_doubt():
    class Shuffled(networks.Indexed):
        def forward(self, x):
            for i in random.sample(range(3), 3):
                x = self.layers[i](x)
            return x

    with pytest.raises(ValueError, match=r"\['layers.0.weight', 'layers.1.weight'\]"):
        MuonAdamW(Shuffled())


@pytest.mark.parametrize("widths", [(8, 8, 8), (8, 4, 8), (3, 8, 2)], ids=str)
def test_a_sequential_ends_in_its_last_layer(widths):
    inner = mlp(widths[-1], 8, widths[-1])
    for model in mlp(*widths), nn.Sequential(mlp(*widths), inner, copy.deepcopy(inner), nn.Tanh()):
        *others, _ = (name for name, x in model.named_parameters() if x.dim() > 1)
        assert in_muon(MuonAdamW(model)) == set(others)


def test_a_last_layer_that_is_applied_twice():
    last = nn.Linear(8, 8)
    assert outputs(MuonAdamW(nn.Sequential(nn.Linear(4, 8), last, nn.Tanh(), last))) == {"1"}


def test_a_helper_that_is_handed_the_module():
    """As diffusers' attention processors are."""

    class Processor:
        def __call__(self, module, x):
            return networks.FirstIsLast.forward(module, x)

    class Delegating(networks.FirstIsLast):
        def forward(self, x):
            return self.processor(self, x)

    model = Delegating()
    model.processor = Processor()
    assert outputs(MuonAdamW(model)) == {"z"}


def test_none_of_the_model_runs():
    def counted(forward):
        def wrapper(self, *args):
            calls.append(self)
            return forward(self, *args)

        return wrapper

    class Watched(networks.FirstIsLast):
        @property
        def front(self):
            calls.append(self)
            return self.a

        @counted
        def forward(self, x):
            self.seen.append(x)
            self.count += 1
            return self.z(x @ self.b.weight.T + self.front(x) * torch.rand(1))

    model, calls = Watched(), []
    nn.utils.parametrizations.spectral_norm(model.b)
    model.seen, model.count = [], nn.Buffer(torch.zeros(()))
    before = copy.deepcopy((model.state_dict(), torch.get_rng_state()))
    assert outputs(MuonAdamW(model)) == {"z"}
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert calls == model.seen == []


@pytest.mark.parametrize("holder", [nn.ParameterList, nn.ParameterDict, None], ids=str)
def test_a_parent_that_lists_its_layers_weights_again_ties_none(holder):
    model = networks.Numbered()
    named = {name.replace(".", "/"): x for name, x in model.named_parameters()}
    if holder:
        model.listed = holder(named if holder is nn.ParameterDict else named.values())
    else:
        for name, param in named.items():
            model.register_parameter(name, param)
    found = {x.replace("/", ".") for x in in_muon(MuonAdamW(model))}
    assert found == hidden(networks.Numbered())


def test_the_kernels_of_keras_have_their_outputs_last():
    shapes = {"conv2d": (3, 3, 2, 4), "dense": (36, 8), "dense_1": (8, 3)}
    kernels = {f"net/{name}/kernel": torch.ones(x) for name, x in shapes.items()}
    model = nn.ModuleDict({"_torch_params": nn.ParameterDict(kernels)})
    optimizer = MuonAdamW(model)
    assert in_muon(optimizer) == in_muon(optimizer, transposed=True)
    assert in_muon(optimizer) == {"_torch_params.net/dense/kernel"}


def test_fsmt_declares_its_embedding_as_its_output():
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "tie_word_embeddings": False}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    with torch.device("meta"):
        model = built("FSMT", "ForConditionalGeneration", **sizes, **heads)
    found = in_muon(MuonAdamW(model))
    assert found == {x for x, its in model.named_parameters() if ".layers." in x and its.dim() > 1}


def test_a_backbone_of_one_block_has_no_output_layer():
    model = built("Llama", "Model", **LLAMA | {"num_hidden_layers": 1})
    assert outputs(MuonAdamW(model)) == set()


def test_wavlm_hands_its_attention_weights_to_a_function():
    with torch.device("meta"):
        model = built("WavLM", "ForCTC", num_hidden_layers=1)
    assert outputs(MuonAdamW(model)) == {"lm_head"}


def test_the_layer_before_a_tied_head_is_hidden():
    model = built("Bert", "ForPreTraining", **LLAMA)
    assert {"cls.predictions.transform.dense.weight", "bert.pooler.dense.weight"} < in_muon(
        MuonAdamW(model)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "task",
    ["", "FOR_CAUSAL_LM_", "FOR_SEQUENCE_CLASSIFICATION_", "FOR_IMAGE_CLASSIFICATION_"],
)
def test_models_of_transformers_need_no_argument(task):
    transformers = pytest.importorskip("transformers")
    names = getattr(transformers.models.auto.modeling_auto, f"MODEL_{task}MAPPING_NAMES")
    count = 0
    for name in [x for x in names.values() if isinstance(x, str)][:: max(1, len(names) // 12)]:
        try:
            kind = getattr(transformers, name)
            with torch.device("meta"):
                model = kind(kind.config_class(num_labels=37))
        except Exception:  # it needs another package, or has no default sizes
            continue
        found = in_muon(MuonAdamW(model))
        widths = {37, getattr(model.config, "vocab_size", 37)} if task else ()
        assert found, name
        assert not [x for x in found if len(model.get_parameter(x)) in widths], name
        count += 1
    assert count > 5
