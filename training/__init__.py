"""The training loop, its callbacks and checkpoints."""

from .callbacks import EarlyStopping, ReduceOnPlateau, Scheduler
from .checkpoint.callback import Checkpoint
from .history import History
from .inference import evaluate, predict
from .loggers import CSVLogger, TensorBoardLogger
from .run import Callback, Run
from .trainer import fit

__all__ = [
    "CSVLogger",
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "History",
    "ReduceOnPlateau",
    "Run",
    "Scheduler",
    "TensorBoardLogger",
    "evaluate",
    "fit",
    "predict",
]
