"""Which parameters `MuonAdamW` gives to which rule."""

import copy
import inspect
import pickle
import typing

import pytest
import torch
from oracle import bits
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fusestep
from fusestep.recipes.muon_adamw import MuonAdamW
from fusestep.rules.muon import Muon, NorMuon

SIZES = {"vocab_size": 40, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 12, "num_key_value_heads": 1}
PROJECTIONS = [f"self_attn.{x}_proj.weight" for x in "qkvo"]
MLP = [f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")]


def built(family, kind="ForCausalLM", **sizes):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, family + kind)(getattr(transformers, f"{family}Config")(**sizes))


def in_muon(optimizer, **fields):
    groups = (x for x in optimizer.param_groups if "ns_steps" in x and fields.items() <= x.items())
    return {name for group in groups for name in group["param_names"]}


def in_layers(prefix, names):
    return {f"{prefix}.{layer}.{name}" for layer in range(2) for name in names}


def assert_trains(model, optimizer):
    ids, losses = torch.arange(12).view(2, 6), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model.eval()(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]


def test_gpt2():
    model = built("GPT2", "LMHeadModel", **SIZES, bos_token_id=0, eos_token_id=0)
    optimizer = MuonAdamW(model, patterns={"*.c_attn.*": {"split": 3}})
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    expected = in_layers("transformer.h", [f"{x}.weight" for x in layers])
    assert in_muon(optimizer) == in_muon(optimizer, transposed=True) == expected
    assert in_muon(optimizer, split=3) == in_layers("transformer.h", ["attn.c_attn.weight"])
    assert "  AdamW, tied: transformer.wte.weight\n" in repr(optimizer)
    assert repr(optimizer).count("transformer.h.*.attn.c_attn.weight") == 1
    assert_trains(model, optimizer)


@pytest.mark.parametrize("kind", ["ForCausalLM", "ForSequenceClassification", "Model"])
def test_llama(kind):
    prefix = "layers" if kind == "Model" else "model.layers"
    assert in_muon(MuonAdamW(built("Llama", kind, **LLAMA))) == in_layers(prefix, PROJECTIONS + MLP)


def test_a_mixture_of_experts():
    model = built("Mixtral", **LLAMA, num_local_experts=3)
    optimizer, experts = MuonAdamW(model), ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    assert in_muon(optimizer, matrices="stack") == in_layers("model.layers", experts)
    expected = in_layers("model.layers", [*PROJECTIONS, "mlp.gate.weight"])
    assert in_muon(optimizer, matrices="flatten") == expected
    assert_trains(model, optimizer)


def test_the_experts_of_dbrx_are_orthogonalised_one_by_one():
    sizes = {"d_model": 8, "n_heads": 2, "n_layers": 1, "vocab_size": 40}
    experts = {"ffn_hidden_size": 12, "moe_num_experts": 3}
    model = built("Dbrx", **sizes, ffn_config=experts, attn_config={"rope_theta": 1e4})
    optimizer, ffn = MuonAdamW(model, lr=1, weight_decay=0), model.transformer.blocks[0].ffn
    for param in ffn.parameters():
        param.detach().zero_()
        param.grad = torch.randn_like(param)
    optimizer.step()
    for param, count in [(ffn.router.layer.weight, 1), *((x, 3) for x in ffn.experts.parameters())]:
        each = [fusestep.orthogonalize(x) * max(x.shape) ** 0.5 for x in param.grad.chunk(count)]
        torch.testing.assert_close(param, -0.2 * torch.cat(each), atol=1e-4, rtol=0)


class LoRA(nn.Module):
    """Named as peft names it."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.ModuleDict({"default": nn.Linear(base.in_features, 2, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(2, base.out_features, bias=False)})
        nn.init.zeros_(self.lora_B.default.weight)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B.default(self.lora_A.default(x))


def test_lora():
    model = built("Llama", **LLAMA).requires_grad_(False)
    model.lm_head = LoRA(model.lm_head)
    for layer in model.model.layers:
        layer.self_attn.v_proj = LoRA(layer.self_attn.v_proj)
    assert_trains(model, optimizer := MuonAdamW(model))
    trained = {name for name, x in model.named_parameters() if x in optimizer.state}
    adapters = [f"lora_{x}.default.weight" for x in "AB"]
    expected = in_layers("model.layers", [f"self_attn.v_proj.{x}" for x in adapters])
    assert trained & in_muon(optimizer) == expected
    assert trained - expected == {f"lm_head.{x}" for x in adapters}


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.Conv2d(4, 4, 3, groups=4),
        nn.LayerNorm((4, 2, 2)),
        nn.Flatten(2),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 2)),
        nn.Flatten(),
        nn.Linear(18, 5),
    )


def test_a_convolutional_network():
    model = convolutional()
    model.positions = nn.Parameter(torch.zeros(4, 4))
    optimizer = MuonAdamW(model)
    expected = {"0.weight", "4.parametrizations.weight.original1"}
    assert in_muon(optimizer) == in_muon(optimizer, matrices="flatten") == expected
    reasons = [
        optimizer.choices[x].reason for x in ("1.weight", "2.weight", "6.weight", "positions")
    ]
    assert reasons == ["depthwise filters", "vector", "output head", "no layer's weight"]


def test_patterns_override_the_choice():
    optimizer = MuonAdamW(convolutional(), muon="6.*", adamw=["0.weight", "4.*"], rule=NorMuon)
    assert in_muon(optimizer) == {"6.weight"}
    assert optimizer.choices["6.weight"] == ("NorMuon", "named by a pattern")
    assert pickle.loads(pickle.dumps(optimizer)).choices == optimizer.choices


def test_it_is_the_combined_optimizer_that_it_stands_for():
    model = nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 2))
    hidden, *others = (twin := copy.deepcopy(model)).parameters()
    reference = fusestep.Combined(
        Muon([hidden], lr=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        fusestep.AdamW(others, lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1),
        max_grad_norm=0.1,
    )
    ours = MuonAdamW(model, 0.1, momentum=0.9, eps=1e-3, max_grad_norm=0.1)
    for batch in torch.randn(2, 4, 3):
        for each, optimizer in ((model, ours), (twin, reference)):
            each(batch).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert list(map(bits, model.parameters())) == list(map(bits, twin.parameters()))


def test_one_cycle_at_its_defaults():
    optimizer = MuonAdamW(convolutional())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    muon, adamw = optimizer.param_groups
    assert (muon["momentum"], adamw["betas"]) == (0.85, (0.85, 0.95))


@pytest.mark.parametrize("rule", ["NorMuon", "normuon", "fusestep.NorMuon"])
def test_as_a_configuration_gives_it(rule):
    given = {"muon": None, "adamw": None, "patterns": None, "betas": [0.8, 0.9], "rule": rule}
    optimizer = fusestep.create("muonADAMW", convolutional(), **given, state_dtype="bfloat16")
    clean = MuonAdamW(convolutional(), rule=NorMuon, betas=(0.8, 0.9), state_dtype=torch.bfloat16)
    assert type(optimizer) is MuonAdamW
    assert optimizer.state_dict()["param_groups"] == clean.state_dict()["param_groups"]


def test_a_parser_of_configurations_finds_every_keyword_and_a_dtypes_name():
    arguments = inspect.signature(MuonAdamW).parameters
    assert {"momentum", "amsgrad", "max_grad_norm"} < arguments.keys()
    for key in ("state_dtype", "ns_dtype"):
        assert str in typing.get_args(arguments[key].annotation)
    defaults = {key: x.default for key, x in arguments.items() if x.default is not x.empty}
    assert MuonAdamW(convolutional(), **defaults).choices == MuonAdamW(convolutional()).choices


def test_by_name():
    assert len(fusestep.create("AdamW", nn.Linear(2, 3)).param_groups[0]["params"]) == 2
    with pytest.raises(ValueError, match=r"did you mean MuonAdamW\? .* Muon, MuonAdamW, NAdam"):
        fusestep.create("muon_adamw", convolutional())
    with pytest.raises(TypeError, match="takes the model itself"):
        fusestep.create("MuonAdamW", convolutional().parameters())


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"rule must be Muon, .* got 'Lion'"):
        MuonAdamW(convolutional(), rule="Lion")
    with pytest.raises(ValueError, match="did you mean NorMuon"):
        MuonAdamW(convolutional(), rule="NorMoun")
    with pytest.raises(TypeError, match="takes the model itself"):
        MuonAdamW(convolutional().parameters())
    with pytest.raises(ValueError, match=r"'7\.weight' matches no parameter"):
        MuonAdamW(convolutional(), adamw="7.weight")
    with pytest.raises(TypeError, match="did you mean momentum"):
        MuonAdamW(convolutional(), momentun=0.9)
    with pytest.raises(ValueError, match="weight is lazy"):
        MuonAdamW(nn.LazyLinear(3))


def test_attention_is_no_output_head():
    layers = {"multi_head": nn.MultiheadAttention(4, 2, bias=False), "fc": nn.Linear(4, 9, False)}
    rules = [choice.rule for choice in MuonAdamW(nn.ModuleDict(layers)).choices.values()]
    assert rules == ["Muon", "Muon", "AdamW"]


@pytest.mark.parametrize("heads", [["fc"], ["cls_classifier", "distillation_classifier"]])
def test_heads_beside_a_classifier_without_weights(heads):
    layers = {name: nn.Linear(4, 4) for name in ["body", *heads]} | {"classifier": nn.Flatten()}
    assert in_muon(MuonAdamW(nn.ModuleDict(layers))) == {"body.weight"}


def test_a_transformer_that_is_called_an_embedder():
    def blocks():
        return nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(2))

    model = nn.ModuleDict(
        {
            "embedder": built("Llama", "Model", **LLAMA),
            "patch_embeddings": blocks(),
            "time_embedding": nn.ModuleDict(
                {"mlp": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))}
            ),
        }
    )
    assert in_muon(MuonAdamW(model)) == in_layers("embedder.layers", PROJECTIONS + MLP)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        checkpoint_wrapper,
        lambda x: torch.jit.script(x),
        lambda x: torch.jit.trace(x, torch.arange(2)),
    ],
    ids=["checkpointed", "scripted", "traced"],
)
def test_a_wrapped_model(wrap):
    if wrap is not checkpoint_wrapper and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6), nn.Linear(6, 9))
    assert in_muon(MuonAdamW(wrap(model))) == {"1.weight"}


@pytest.mark.parametrize(("family", "shape"), [("Mixtral", (3, 24, 1)), ("GptOss", (3, 1, 24))])
def test_normuon_finds_the_outputs_of_experts(family, shape):
    model = built(family, **LLAMA, head_dim=4, num_local_experts=3, num_experts_per_tok=2)
    assert second_moment(model, "model.layers.0.mlp.experts.gate_up_proj").shape == shape


def test_normuon_finds_the_outputs_of_a_transposed_convolution():
    model = nn.Sequential(nn.ConvTranspose2d(5, 3, 2), nn.Conv2d(3, 2, 1))
    assert second_moment(model, "0.weight").numel() == 3 * 2 * 2


def second_moment(model, name):
    optimizer, param = MuonAdamW(model, rule=NorMuon), model.get_parameter(name)
    param.grad = torch.randn_like(param)
    optimizer.step()
    (found,) = (x for key, x in optimizer.state[param].items() if "second" in key and x.any())
    return found
