"""A PyTorch built with `USE_DISTRIBUTED=0`."""

import subprocess
import sys

PROGRAM = """
import copy, pickle, sys

class WithoutDistributed:
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed":  # which asks for these, to know whether it was built
            for init in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
                vars(sys.modules["torch._C"]).pop(init, None)

sys.meta_path.insert(0, WithoutDistributed())
import torch, fusestep, fusestep.cli.main
assert not torch.distributed.is_available()

def train(model, optimizer, inputs):
    before = copy.deepcopy(list(model.parameters()))
    model(inputs).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert not any(map(torch.equal, before, model.parameters()))
    optimizer.load_state_dict(pickle.loads(pickle.dumps(optimizer.state_dict())))

layer, inputs = torch.nn.Linear(4, 4, bias=False), torch.randn(3, 4)
train(layer, fusestep.AdamW(layer.parameters(), max_grad_norm=1), inputs)
train(layer, fusestep.Muon(layer.parameters()), inputs)

table = torch.nn.Embedding(5, 4, sparse=True)
optimizer = fusestep.SparseAdam(table.parameters())
train(table, optimizer, torch.tensor([1, 1, 3]))
optimizer.fuse_lookups(table)
train(table, optimizer, torch.tensor([1, 1, 3]))

before = layer.weight.detach().clone()
with fusestep.SGD(layer.parameters(), lr=1).step_in_backward():
    layer.weight.sum().backward()
assert torch.equal(layer.weight, before - 1)
"""


def test_one_process_needs_nothing_of_torch_distributed():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
