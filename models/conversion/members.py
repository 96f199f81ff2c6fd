"""The converted model's own copies of a module's layers, parameters, buffers and constants."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ...graph import Layer, Wrap
from ...graph.submodules.container import Container
from .errors import ConversionError
from .stock_layers import Counterpart, counterpart


class Members:
    """Copies each of `root`'s tensors once, so that ties stay.

    Attributes:
        paths: The first path of each submodule.
        layers: The layer that takes the place of a submodule, whose `forward` is then not traced.
        tensors: Each parameter, buffer and constant, by its first path.
        updatable: The ids of the buffers that `forward` may change: those in the `state_dict` that
            none of the `layers` holds.
        device_types: Those whose autocast matters, since a model may move to a GPU later.
        dtype: That of the first matrix, since norms often stay in float32.
    """

    def __init__(self, root: nn.Module, *, shares_tensors: bool = False) -> None:
        self.root = root
        self.paths = {module: path for path, module in root.named_modules()}
        self.tensors: dict[str, Tensor] = dict([*root.named_parameters(), *root.named_buffers()])
        self.saved = {id(x) for x in root.state_dict(keep_vars=True).values()}
        self.device = next((x.device for x in self.tensors.values()), torch.get_default_device())
        self.device_types = {self.device.type, "cuda"}
        floating = [p for p in root.parameters() if p.is_floating_point()]
        self.dtype = min(floating, key=lambda p: p.ndim < 2, default=torch.empty(0)).dtype
        self._tensor_paths: dict[Hashable, str] = {id(x): k for k, x in self.tensors.items()}
        self._memory = {x.untyped_storage().data_ptr() for x in self.tensors.values()}
        self._constants: list[str] = []
        self._copies: dict[int, Any] = {id(x): x for x in self.tensors.values() if shares_tensors}
        self.layers: dict[nn.Module, Counterpart] = {}
        self._find_layers(root)
        held = {id(x) for module in self.layers for x in module.buffers()}
        self.updatable = (self.saved & set(map(id, root.buffers()))) - held

    def _find_layers(self, parent: nn.Module) -> None:
        for module in parent.children():
            if isinstance(module, Layer) and not any(isinstance(m, Wrap) for m in module.modules()):
                self.layers[module] = Counterpart(deepcopy(module, self._copies))
            elif found := counterpart(module, self.copy):
                self.layers[module] = found
            else:
                self._find_layers(module)

    def copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            copy, is_learned = tensor.detach().clone(), isinstance(tensor, nn.Parameter)
            self._copies[id(tensor)] = (
                nn.Parameter(copy, tensor.requires_grad) if is_learned else copy
            )
        return self._copies[id(tensor)]  # type: ignore[no-any-return]

    def path_of(self, tensor: Tensor) -> str:
        """The path of a parameter or buffer. Any other tensor becomes a constant with a new one."""
        if id(tensor) in self._tensor_paths:
            return self._tensor_paths[id(tensor)]
        if tensor.is_meta:
            raise ConversionError(
                "it uses a tensor from code that cannot be traced, such as TorchScript, vmap or a "
                "C++ extension"
            )
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            raise ConversionError(
                "it uses a learned tensor that the module does not hold",
                "register it, or its module, as an attribute; for a list, use nn.ModuleList",
            )
        tensor = tensor.to_dense()
        if tensor.numel() and tensor.untyped_storage().data_ptr() in self._memory:
            raise ConversionError(
                "it uses a tensor that shares memory with a parameter or buffer, and follows it",
                "take that view in forward",
            )
        flat = tensor.cpu().resolve_conj().contiguous().view(-1)
        content = tensor.shape, tensor.dtype, flat.view(torch.uint8).numpy().tobytes()
        if content not in self._tensor_paths:
            names = (f"tensor_{count}" for count in itertools.count())
            path = next(n for n in names if n not in self.tensors and not hasattr(self.root, n))
            self._tensor_paths[content] = path
            self.tensors[path] = tensor.to(self.device, copy=True)
            self._constants.append(path)
        return self._tensor_paths[content]

    def as_containers(self, called: set[nn.Module], read: set[str]) -> nn.Module:
        """The root's tree, with the layers that are `called` and the constants that are `read`."""
        made: dict[nn.Module, nn.Module] = {}

        def mirror(module: nn.Module) -> nn.Module:
            if module in made:
                return made[module]
            new: nn.Module
            if module in self.layers and self.layers[module].layer in called:
                new = made[module] = self.layers[module].layer
            else:
                new = made[module] = Container(type(module).__name__)
                new._modules = {k: mirror(m) for k, m in module._modules.items() if m is not None}
                for table in ("_parameters", "_buffers"):
                    own = getattr(module, table).items()
                    vars(new)[table] = {key: self.copy(x) for key, x in own if x is not None}
                new._non_persistent_buffers_set = set(module._non_persistent_buffers_set)
            new.training = module.training
            return new

        root = mirror(self.root)
        for path in filter(read.__contains__, self._constants):
            root.register_buffer(path, self.copy(self.tensors[path]), persistent=False)
        return root
