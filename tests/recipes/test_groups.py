import pytest
import torch
from torch import nn

from fusestep.recipes.groups import param_groups


@pytest.fixture
def model():
    return nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 2)})


def without_tensors(groups):
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def test_overlapping_patterns_merge_and_the_later_wins(model):
    groups = param_groups(model, {"head.*": {"lr": 1, "eps": 2}, "*.bias": {"lr": 3}})
    assert without_tensors(groups) == [
        {"param_names": ["body.weight"]},
        {"param_names": ["head.weight"], "lr": 1, "eps": 2},
        {"param_names": ["head.bias"], "lr": 3, "eps": 2},
        {"param_names": ["body.bias"], "lr": 3},
    ]


def test_the_optimizer_gets_tensors_names_and_options(model):
    patterns = {"*.bias": {"weight_decay": 0}}
    weights, biases = torch.optim.AdamW(param_groups(model, patterns)).param_groups
    assert biases["param_names"] == ["body.bias", "head.bias"]
    assert list(map(id, biases["params"])) == [id(model.body.bias), id(model.head.bias)]
    assert (weights["weight_decay"], biases["weight_decay"]) == (0.01, 0)
    assert patterns == {"*.bias": {"weight_decay": 0}}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("ndim<2", ["scale", "body.bias", "head.bias"]),
        ("ndim <= 1", ["scale", "body.bias", "head.bias"]),
        ("ndim==0", ["scale"]),
        ("ndim>1", ["body.weight", "head.weight"]),
        ("ndim>=3", []),
        ("head.* ndim!=1", ["head.weight"]),
        ("head.bias ndim==2", []),
    ],
)
def test_selects_by_rank(model, pattern, expected):
    model.scale = nn.Parameter(torch.ones(()))
    groups = param_groups(model, {pattern: {"lr": 1}})
    assert [name for x in groups if "lr" in x for name in x["param_names"]] == expected
    assert sum(len(x["params"]) for x in groups) == 5


def test_ranks_merge_with_names_as_any_pattern_does(model):
    by_rank = param_groups(model, {"head.*": {"lr": 1, "eps": 2}, "ndim<2": {"lr": 3}})
    by_name = param_groups(model, {"head.*": {"lr": 1, "eps": 2}, "*.bias": {"lr": 3}})
    assert without_tensors(by_rank) == without_tensors(by_name)


def test_a_name_that_reads_as_a_rank_is_a_name():
    named = {"ndim<2": torch.ones(2, 2), "bias": torch.ones(2)}
    assert param_groups(named, {"ndim<2": {}})[1]["param_names"] == ["ndim<2"]


def test_mistakes_with_ranks(model):
    with pytest.raises(ValueError, match=r"'haed.\*' matches no parameter. Near names: head"):
        param_groups(model, {"haed.* ndim<2": {}})
    with pytest.raises(ValueError, match="written as in 'ndim<2'"):
        param_groups(model, {"rank<2": {}})
    with pytest.raises(ValueError, match="is lazy and has no rank yet"):
        param_groups(nn.LazyLinear(2), {"ndim<2": {}})


def test_no_group_is_empty(model):
    assert len(param_groups(model, {"*": {"lr": 1}})) == len(param_groups(model, {})) == 1


def test_a_tied_parameter_appears_once_and_matches_by_any_name(model):
    model.head.weight = model.body.weight
    assert without_tensors(param_groups(model, {"head.weight": {"lr": 1}})) == [
        {"param_names": ["body.bias", "head.bias"]},
        {"param_names": ["body.weight"], "lr": 1},
    ]


@pytest.mark.parametrize("container", [iter, list, dict])
def test_accepts_named_parameters(model, container):
    patterns = {"*.bias": {"lr": 1}}
    groups = param_groups(container(model.named_parameters()), patterns)
    assert without_tensors(groups) == without_tensors(param_groups(model, patterns))


def test_an_exact_name_is_not_read_as_a_glob():
    named = {"w[0]": torch.ones(1), "w0": torch.ones(1)}
    groups = param_groups(named, {"w[0]": {"lr": 1}})
    assert without_tensors(groups) == [{"param_names": ["w0"]}, {"param_names": ["w[0]"], "lr": 1}]


@pytest.mark.parametrize(
    ("pattern", "nearest"),
    [("*.bais", "body.bias, head.bias"), ("head", "head.weight, head.bias"), ("Head.*", "head")],
)
def test_a_pattern_without_a_match_lists_near_names(model, pattern, nearest):
    with pytest.raises(ValueError, match=f"matches no parameter. Near names: {nearest}"):
        param_groups(model, {pattern: {"lr": 1}})


def test_bad_arguments(model):
    with pytest.raises(TypeError, match="named_parameters"):
        param_groups(model.parameters(), {})
    with pytest.raises(TypeError, match="named_parameters"):
        param_groups(model.named_parameters, {})
    with pytest.raises(ValueError, match="no parameters"):
        param_groups(nn.ReLU(), {})
    with pytest.raises(TypeError, match="patterns must be a dict"):
        param_groups(model, ["*.bias"])
    with pytest.raises(TypeError, match="dict of options"):
        param_groups(model, {"*.bias": 0.1})
    with pytest.raises(ValueError, match="cannot set 'params'"):
        param_groups(model, {"*.bias": {"params": []}})
