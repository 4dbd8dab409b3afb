"""Carries the strides of a replaced value forward, and restores the old ones for the readers that depend on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from frostfold.analysis import layouts, ops
from frostfold.analysis.effects import Effects
from frostfold.graph.fakes import Fakes
from frostfold.graph.nodes import fake


class LayoutKeeper:
    """Keeps the recorded strides true as rewrites change them. `call` adds a node to the graph."""

    def __init__(self, effects: Effects, fakes: Fakes, call: Callable[..., Node]) -> None:
        self._effects, self._fakes, self._call = effects, fakes, call
        #: Values whose real strides may differ from the recorded ones, and whose readers have been seen to.
        self._doubted: set[Node] = set()

    def spread(self, start: Node, before: Any, readers: list[Node]) -> None:
        """`start` has taken the place of a value like `before` for these readers.

        Fake kernels do not always predict strides. Past one that may not, the old layout is restored regardless.
        """
        pending = [(start, before, readers, False)]
        # A node is visited once for each path to it, and only the first visit sees what its readers expect.
        expected = {start: before}
        while pending:
            node, before, readers, is_doubtful = pending.pop()
            looks_same = layouts.has_same_layout(before, fake(node))
            is_doubtful = is_doubtful or (looks_same and layouts.hints_at_other_format(before, fake(node)))
            if looks_same and (not is_doubtful or node in self._doubted):
                continue
            if is_doubtful:
                self._doubted.add(node)
            stride_sensitive = []
            for reader in dict.fromkeys(reader for reader in readers if reader in node.users):
                if self._needs_old_layout(reader, node, expected[node]):
                    stride_sensitive.append(reader)
                elif self._effects.is_stable(reader) and not layouts.ignores_input_layout(reader):
                    doubt = is_doubtful or not layouts.has_predictable_layout(reader)
                    expected.setdefault(reader, fake(reader))
                    pending.append((reader, fake(reader), list(reader.users), doubt))
                    reader.meta["val"] = self._fakes.infer(reader.target, reader.args, reader.kwargs)
            if stride_sensitive:
                self._restore(node, expected[node], stride_sensitive)

    def _restore(self, node: Node, like: torch.Tensor, readers: list[Node]) -> None:
        restored = layouts.restride(self._call, node, like)
        if node in self._effects.returned:
            self._effects.returned.update(ops.storage_of(restored))
        for reader in readers:
            reader.replace_input_with(node, restored)

    def _needs_old_layout(self, reader: Node, node: Node, before: Any) -> bool:
        if not isinstance(before, torch.Tensor):
            return False
        if self._effects.needs_strides(reader) or ops.loses_precision_by_layout(reader):
            return True
        is_returned_view = reader in self._effects.returned and node in ops.aliased_inputs(reader)
        reaches_caller = reader.op == "output" or is_returned_view
        # A returned view of an input or of state must stay one.
        return reaches_caller and layouts.is_dense(before) and ops.view_base(node).op != "placeholder"
