"""state_spec() and explain()."""

import pytest
import torch
from oracle import RULES, follow, parameter

import fusestep


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "master_bits": 24}])
@pytest.mark.parametrize("name", RULES)
def test_the_spec_predicts_what_is_allocated(name, options):
    params = [parameter(100, 50, dtype=torch.bfloat16), parameter(7, dtype=torch.complex64)]
    optimizer = RULES[name](params, **options)
    spec = optimizer.state_spec()
    assert len(optimizer.state) == 0
    states = {
        id(x): x for entry in optimizer.state_dict()["state"].values() for x in entry.values()
    }
    assert spec.bytes == sum(state.nbytes for state in states.values())


@pytest.mark.parametrize(
    ("name", "display_name", "slots"),
    [
        ("ProximalYogi", "Proximal Yogi", [("v", 1e-6), ("m", 0)]),
        ("OnlineYogi", "Online Yogi", [("vs", 0.1), ("linears", 0)]),
        ("FTRL", "FTRL", [("accumulators", 0.1), ("linears", 0)]),
        ("BoundedAdagrad", "Bounded Adagrad", [("accumulators", 0.1)]),
        ("ProximalAdagrad", "Proximal Adagrad", [("accumulators", 0.1)]),
    ],
)
def test_states_come_in_the_tpus_order(name, display_name, slots):
    spec = RULES[name]([parameter(10, 4)]).state_spec()
    per_element = [(x.name, x.start, x.bytes) for x in spec if x.extent == "element"]
    assert (spec.display_name, per_element) == (display_name, [(*x, 160) for x in slots])


@pytest.mark.parametrize(
    ("dtype", "options", "passes", "moved"),
    [
        (torch.float32, {}, 1, 28),
        (torch.float32, {"max_grad_norm": 1}, 2, 32),
        (torch.bfloat16, {}, 1, 14),
    ],
)
def test_explain_counts_passes_and_bytes(dtype, options, passes, moved, device, request):
    text = fusestep.AdamW([parameter(8, dtype=dtype, device=device)], **options).explain()
    assert f"back end: {request.node.callspec.params['device']}\npasses: {passes} " in text
    assert f"bytes moved per element: {moved}\n" in text
    assert "sqrt" in text.partition("code of stage")[2]


def test_names_never_reach_compiled_code(device):
    odd = 'x"\n); import os  # %0 @work {}'
    rule = type(odd, (fusestep.Momentum,), {})
    optimizer = rule([(odd, parameter(3, device=device))], max_grad_norm=1)
    follow(optimizer, steps=1)
    assert odd not in optimizer.explain().partition("code of stage")[2]


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8}], ids=str)
@pytest.mark.parametrize("sparse", [False, True])
def test_reports_do_not_depend_on_the_gradients(sparse, options):
    table, vector, idle = parameter(128, 32), parameter(5000), parameter(3)
    optimizer = fusestep.Combined(
        fusestep.Adam([table, vector]), fusestep.Lion([idle]), max_grad_norm=1, **options
    )

    def reports():
        return optimizer.state_spec(), *(optimizer.explain(False, sparse=x) for x in (False, True))

    before = reports()
    for param in (table, vector):
        param.grad = torch.ones_like(param).to_sparse(1) if sparse else torch.ones_like(param)
    assert reports() == before
    optimizer.zero_grad()
    assert reports() == before
