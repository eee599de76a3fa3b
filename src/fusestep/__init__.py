"""PyTorch optimizers, written once as tensor math and compiled into one pass over memory.

The names in `__all__` are the public interface. Every other module is private.
"""

import sys
from typing import TYPE_CHECKING, NoReturn

from fusestep import functional, schedules
from fusestep.backends.choice import backend
from fusestep.fusing.fusion import explain, fuse, unfuse
from fusestep.integrations.lightning import lightning_callback
from fusestep.integrations.transformers import for_trainer
from fusestep.language.fields import (
    OPTION,
    ORDERED,
    Decay,
    Float,
    Fraction,
    NonNegative,
    Positive,
    Range,
    WarnOnChange,
)
from fusestep.language.matrices import matrix_function
from fusestep.language.positions import positions
from fusestep.language.reductions import total
from fusestep.language.reports import report
from fusestep.language.states import MAX_WINDOW, State
from fusestep.language.symmetric import symmetric_product
from fusestep.language.trace import RuleError
from fusestep.optim.combined import Combined
from fusestep.optim.distributed import load_distributed
from fusestep.optim.optimizer import Optimizer
from fusestep.optim.registry import create, optimizers
from fusestep.optim.registry import missing_attribute as _missing_attribute
from fusestep.recipes.groups import param_groups
from fusestep.recipes.muon_adamw import MuonAdamW
from fusestep.rules.adagrad import Adagrad, BoundedAdagrad, RowwiseAdagrad
from fusestep.rules.adam import AdaBelief, Adam, Adamax, AdamW, AdEMAMix, NAdam, RAdam, SparseAdam
from fusestep.rules.adopt import Adan, Adopt
from fusestep.rules.averaged import ASGD
from fusestep.rules.factored import CAME, Adafactor, AdafactorHF
from fusestep.rules.layerwise import Lamb, Lars
from fusestep.rules.markers import CenteredSquares, Squares, Weights, Wide
from fusestep.rules.momentum import SGD, Momentum, Nesterov
from fusestep.rules.muon import Muon, NorMuon
from fusestep.rules.newton_schulz import orthogonalize
from fusestep.rules.prodigy import Prodigy
from fusestep.rules.projected import SOAP, GaLoreAdamW
from fusestep.rules.proximal import FTRL, OnlineYogi, ProximalAdagrad, ProximalYogi
from fusestep.rules.rmsprop import Adadelta, RMSprop, RMSpropMX, RMSpropTF
from fusestep.rules.schedule_free import AdamWScheduleFree, SGDScheduleFree
from fusestep.rules.signs import Lion, Rprop
from fusestep.rules.yellowfin import GlobalYellowFin, YellowFin
from fusestep.schedules.scheduler import Scheduler
from fusestep.tables.embedding_bags import EmbeddingBags
from fusestep.tables.sharded import shard_table

__all__ = [
    "ASGD",
    "CAME",
    "FTRL",
    "MAX_WINDOW",
    "OPTION",
    "ORDERED",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "AdafactorHF",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "Adopt",
    "BoundedAdagrad",
    "CenteredSquares",
    "Combined",
    "Decay",
    "EmbeddingBags",
    "Float",
    "Fraction",
    "GaLoreAdamW",
    "GlobalYellowFin",
    "Lamb",
    "Lars",
    "Lion",
    "Momentum",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "Nesterov",
    "NonNegative",
    "NorMuon",
    "OnlineYogi",
    "Optimizer",
    "Positive",
    "Prodigy",
    "ProximalAdagrad",
    "ProximalYogi",
    "RAdam",
    "RMSprop",
    "RMSpropMX",
    "RMSpropTF",
    "Range",
    "RowwiseAdagrad",
    "Rprop",
    "RuleError",
    "SGDScheduleFree",
    "Scheduler",
    "SparseAdam",
    "Squares",
    "State",
    "WarnOnChange",
    "Weights",
    "Wide",
    "YellowFin",
    "backend",
    "create",
    "explain",
    "for_trainer",
    "functional",
    "fuse",
    "lightning_callback",
    "load_distributed",
    "matrix_function",
    "optimizers",
    "orthogonalize",
    "param_groups",
    "positions",
    "report",
    "schedules",
    "shard_table",
    "symmetric_product",
    "total",
    "unfuse",
]

if not TYPE_CHECKING:  # where it would make every misspelled name pass

    def __getattr__(name: str) -> NoReturn:
        raise _missing_attribute(name, sys._getframe(1))
