"""The state of an unfinished fit, kept on disk so that it can resume."""

import hashlib
import json
import os
import re
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from cdvae_pyro.atomic import written_whole
from cdvae_pyro.errors import StorageError
from cdvae_pyro.inference.stopping import Plateau
from cdvae_pyro.inference.training import Trainer
from cdvae_pyro.models.members import tensors


class Checkpoint:
    """A file that holds one trainer's state. It is never read by, or replaced for, another fit.

    ``settings`` describes whatever else the fit depends on, besides its data and its seed.
    """

    def __init__(self, path: str | os.PathLike[str], trainer: Trainer, settings: str) -> None:
        self.path, self.trainer = Path(path), trainer
        settings = re.sub(r" at 0x\w+", "", settings)  # a function's address differs between runs
        roles = trainer.records.encoding.columns
        digest = hashlib.blake2b(f"{settings} {trainer.seed} {roles}".encode())
        digest.update(trainer.records.panel.keys.data)
        for values in vars(trainer.records).values():
            if isinstance(values, torch.Tensor):
                digest.update(values.flatten().numpy().data)
        self.fingerprint = digest.hexdigest()

    def restore(self) -> None:
        """Put the trainer where the file left off, if there is a file."""
        if not self.path.exists():
            return
        try:
            with safe_open(self.path, "pt") as file:
                header = file.metadata() or {}
            if header.get("fingerprint") != self.fingerprint:
                raise ValueError("it was written for other data, settings or seed")
            state = safetensors.torch.load_file(self.path)
            self.trainer.log = state.pop("log").tolist()
            self.trainer.plateau = Plateau(**json.loads(header["plateau"]))
            for name, tensor in tensors(self.trainer).items():
                tensor.detach().copy_(state[name])
        except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
            raise StorageError(
                f"Cannot resume from {str(self.path)!r}: {error}. Name another checkpoint file."
            ) from error

    def write(self) -> None:
        """Replace the file by the trainer's current state."""
        trainer = self.trainer
        if trainer.ranks.rank:
            return
        state = {
            name: value.detach().cpu().clone() for name, value in tensors(self.trainer).items()
        }
        state["log"] = torch.tensor(trainer.log, dtype=torch.float64)
        header = {"fingerprint": self.fingerprint, "plateau": json.dumps(asdict(trainer.plateau))}
        with written_whole(self.path) as file:
            file.write(safetensors.torch.save(state, header))
