"""A port for each job, so that jobs on one node do not meet at PyTorch's default rendezvous."""

import os
import socket
from collections.abc import Container

# Below those of personal clusters, and so below the ephemeral ones.
_PORTS = range(10_000, 20_000)
_TRIES = 100


def choose_port(taken: Container[int | None]) -> int:
    for _ in range(_TRIES):
        port = _PORTS[int.from_bytes(os.urandom(4)) % len(_PORTS)]
        if port not in taken and _is_free(port):
            break
    return port


def rendezvous_variables(address: str, port: int) -> dict[str, str]:
    """`torch.distributed` reads the plain names, and torchrun those with its prefix."""
    values = {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    return values | {f"PET_{name}": value for name, value in values.items()}


def _is_free(port: int) -> bool:
    with socket.socket() as trial:
        try:
            trial.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
