"""Hugging Face's Trainer, Accelerate and Lightning drive fusestep as they drive torch.optim."""

from contextlib import nullcontext
from functools import partial

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fusestep

VOCABULARY = 32
TOKENS = torch.randint(VOCABULARY, (32, 8), generator=torch.Generator().manual_seed(0))
EXACT = {"rtol": 0, "atol": 0}
# Attention's key bias has no true gradient, and a tiny eps would turn its noise into steps.
ADAMW = {"lr": 1e-2, "eps": 1e-4, "weight_decay": 0.1}


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)  # a process-wide singleton


def tiny_gpt():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=8, n_embd=32, n_layer=1, n_head=2
    )
    return transformers.GPT2LMHeadModel(config)


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(VOCABULARY, 8)
        self.head = nn.Linear(8, VOCABULARY)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.table(input_ids[:, :-1]))
        return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2), input_ids[:, 1:])}


def trainer_for(model, folder, how, **arguments):
    arguments = {"max_steps": 6, "save_strategy": "no", "warmup_steps": 2} | arguments
    training = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True, **arguments
    )
    dataset = [{"input_ids": row, "labels": row} for row in TOKENS]
    return transformers.Trainer(model, training, train_dataset=dataset, **how)


def trained(trainer, **arguments):
    trainer.train(**arguments)
    return trainer.model.state_dict()


def test_trainer_follows_torch_optim(tmp_path):
    def trainer(rule):
        how = {"optimizer_cls_and_kwargs": (rule, ADAMW)}
        return trainer_for(tiny_gpt(), tmp_path, how, weight_decay=1)

    expected = trained(trainer(torch.optim.AdamW))
    ours = trainer(fusestep.AdamW)
    assert_close(trained(ours), expected)
    assert isinstance(ours.optimizer.optimizer, fusestep.AdamW)
    assert [group["weight_decay"] for group in ours.optimizer.param_groups] == [1, 0]


@pytest.mark.parametrize(
    ("rule", "options", "dtype"),
    [
        (fusestep.AdamW, ADAMW, torch.float32),
        (fusestep.GlobalYellowFin, {}, torch.float32),
        (fusestep.ProximalYogi, {"skip_nonfinite": True}, torch.float32),
        (fusestep.AdamW, {"state_dtype": torch.int8, "master_bits": 24}, torch.bfloat16),
    ],
    ids=["AdamW", "shared state", "no weight_decay field", "compact"],
)
@pytest.mark.sampled(3)
def test_trainer_stops_and_resumes_exactly(rule, options, dtype, tmp_path):
    def trainer(**arguments):
        how = {"optimizer_cls_and_kwargs": (rule, options)}
        return trainer_for(tiny_gpt().to(dtype), tmp_path, how, **arguments)

    unbroken = trained(trainer(save_strategy="steps", save_steps=3))
    resumed = trained(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_close(resumed, unbroken, **EXACT)
    assert not torch.equal(unbroken["lm_head.weight"], tiny_gpt().to(dtype).lm_head.weight)


def test_trainer_resumes_the_checkpoint_of_its_own_optimizer(tmp_path):
    stock = {"learning_rate": 1e-2, "adam_epsilon": 1e-4, "weight_decay": 0.1}
    first = trainer_for(tiny_gpt(), tmp_path, {}, save_strategy="steps", save_steps=3, **stock)
    unbroken = trained(first)
    second = trainer_for(tiny_gpt(), tmp_path, {"optimizer_cls_and_kwargs": (fusestep.AdamW, {})})
    assert_close(trained(second, resume_from_checkpoint=str(tmp_path / "checkpoint-3")), unbroken)


def accelerated(rule, **arguments):
    accelerator, model = Accelerator(cpu=True, **arguments), Bigram()
    optimizer = rule(model.parameters(), **ADAMW)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)

    def train(tokens):
        for batch in tokens.split(4):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return model.state_dict()

    return accelerator, train


def test_accelerate_follows_torch_optim_with_accumulation():
    _, ours = accelerated(fusestep.AdamW, gradient_accumulation_steps=2)
    weights = ours(TOKENS)
    _, theirs = accelerated(torch.optim.AdamW, gradient_accumulation_steps=2)
    assert_close(weights, theirs(TOKENS))


def test_accelerate_resumes_exactly(tmp_path):
    rule = partial(fusestep.AdamW, state_dtype=torch.bfloat16)
    accelerator, train = accelerated(rule, mixed_precision="bf16")
    train(TOKENS[:16])
    accelerator.save_state(tmp_path)
    unbroken = train(TOKENS[16:])
    accelerator, train = accelerated(rule, mixed_precision="bf16")
    accelerator.load_state(tmp_path)
    assert_close(train(TOKENS[16:]), unbroken, **EXACT)


def test_embeddings_are_resized_after_prepare():
    def run(rule):
        model = tiny_gpt()
        model, optimizer = Accelerator(cpu=True).prepare(model, rule(model.parameters(), **ADAMW))
        model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
        for batch in (TOKENS + 8).split(16):
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        assert optimizer.state[model.lm_head.weight]["exp_avg"].shape[0] == VOCABULARY + 8
        return model.state_dict()

    assert_close(run(fusestep.AdamW), run(torch.optim.AdamW))


class Lit(lightning.LightningModule):
    def __init__(self, rule):
        super().__init__()
        self.model, self.rule = Bigram(), rule

    def training_step(self, batch):
        return self.model(batch)["loss"]

    def configure_optimizers(self):
        optimizer = self.rule(self.parameters(), **ADAMW)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fitted(rule, epochs=1, ckpt_path=None, module=Lit, **arguments):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    arguments |= dict.fromkeys(quiet, False)
    trainer = lightning.Trainer(
        accelerator="cpu", precision="bf16-mixed", max_epochs=epochs, **arguments
    )
    trainer.fit(module(rule), DataLoader(TOKENS, batch_size=8), ckpt_path=ckpt_path)
    return trainer


def test_lightning_clips_under_bf16_mixed():
    theirs = fitted(torch.optim.AdamW, gradient_clip_val=0.01).model.state_dict()
    by_lightning = fitted(fusestep.AdamW, gradient_clip_val=0.01).model.state_dict()
    in_the_step = fitted(partial(fusestep.AdamW, max_grad_norm=0.01)).model.state_dict()
    unclipped = fitted(fusestep.AdamW).model.state_dict()
    assert_close(by_lightning, theirs)
    assert_close(in_the_step, theirs)
    assert (unclipped["model.head.weight"] - theirs["model.head.weight"]).abs().max() > 1e-3


def test_lightning_refuses_to_clip_beside_an_optimizer_that_unscales():
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fitted(partial(fusestep.AdamW, skip_nonfinite=True), gradient_clip_val=1)


def test_lightning_resumes_exactly(tmp_path):
    fitted(fusestep.AdamW, gradient_clip_val=0.1).save_checkpoint(tmp_path / "last.ckpt")
    resumed = fitted(fusestep.AdamW, 2, tmp_path / "last.ckpt", gradient_clip_val=0.1)
    unbroken = fitted(fusestep.AdamW, 2, gradient_clip_val=0.1)
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), **EXACT)


def in_two_parts(params, second=fusestep.AdamW, **fields):
    table, *head = params
    return fusestep.Combined(fusestep.AdamW([table], **fields), second(head, **fields))


two_rules = partial(in_two_parts, second=fusestep.Lamb)


def test_trainer_drives_and_resumes_a_combined(tmp_path):
    def trainer(rule, **arguments):
        model = Bigram()
        how = {"optimizers": (rule(model.parameters(), **ADAMW), None)}
        return trainer_for(model, tmp_path, how, **arguments)

    assert_close(trained(trainer(in_two_parts)), trained(trainer(torch.optim.AdamW)))
    unbroken = trained(trainer(two_rules, save_strategy="steps", save_steps=3))
    resumed = trained(trainer(two_rules), resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_close(resumed, unbroken, **EXACT)


def test_accelerate_drives_and_resumes_a_combined(tmp_path):
    assert_close(*(accelerated(x)[1](TOKENS) for x in (in_two_parts, torch.optim.AdamW)))
    accelerator, train = accelerated(two_rules)
    train(TOKENS[:16])
    accelerator.save_state(tmp_path)
    unbroken = train(TOKENS[16:])
    accelerator, train = accelerated(two_rules)
    accelerator.load_state(tmp_path)
    assert_close(train(TOKENS[16:]), unbroken, **EXACT)


def test_lightning_drives_and_resumes_a_combined(tmp_path):
    assert_close(*(fitted(x).model.state_dict() for x in (in_two_parts, torch.optim.AdamW)))
    fitted(two_rules).save_checkpoint(tmp_path / "last.ckpt")
    resumed, unbroken = fitted(two_rules, 2, tmp_path / "last.ckpt"), fitted(two_rules, 2)
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), **EXACT)


def test_accelerate_saves_the_averaged_weights(tmp_path):
    accelerator, model = Accelerator(cpu=True), Bigram()
    model, optimizer = accelerator.prepare(model, fusestep.SGDScheduleFree(model.parameters()))
    for _ in range(3):
        accelerator.backward(model(TOKENS)["loss"])
        optimizer.step()
    weight, z = model.head.weight.detach().clone(), optimizer.state[model.head.weight]["z"]
    optimizer.eval()
    accelerator.save_state(tmp_path)
    optimizer.train()
    assert_close(load_file(tmp_path / "model.safetensors")["head.weight"], z + (weight - z) / 0.9)
    accelerator.load_state(tmp_path)
    optimizer.train()
    assert_close(model.head.weight, weight)


class LitInBackward(Lit):
    """As in docs/in-backward.md."""

    def __init__(self, rule):
        super().__init__(rule)
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        with optimizer.optimizer.step_in_backward():
            self.manual_backward(self.model(batch)["loss"])
        optimizer.step()  # which only counts the step


def test_lightning_steps_inside_backward():
    inside, separate = (fitted(fusestep.AdamW, module=x) for x in (LitInBackward, Lit))
    assert_close(inside.model.state_dict(), separate.model.state_dict(), **EXACT)
    assert inside.global_step == 4


def test_accelerate_steps_inside_backward_with_accumulation():
    results = []
    for inside in (False, True):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Bigram()
        model, optimizer = accelerator.prepare(model, fusestep.AdamW(model.parameters()))
        for batch in TOKENS.split(8):
            with accelerator.accumulate(model):
                steps_now = inside and accelerator.sync_gradients
                with optimizer.optimizer.step_in_backward() if steps_now else nullcontext():
                    accelerator.backward(model(batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        results.append(model.state_dict())
    assert_close(*results, **EXACT)
