"""Takes hyperacc's process-wide changes out for a while, so that an oracle runs none of its code.

It notes each change as it is made, and relies on no switch of hyperacc's: a fault there would be on both
sides of a comparison.
"""

import contextlib
import functools
import types
import weakref

import torch

from hyperacc.runtime.edits import Edits

_ABSENT = object()
_set_attribute, _register = Edits.set_attribute, torch.library.Library.impl
#: By a token of its own, each patch of a class or a Python module: (owner, name, before, ours). Oldest first.
_patches = {}
#: For each library, the calls that put kernels of hyperacc's over ATen's.
_kernels = weakref.WeakKeyDictionary()


@functools.wraps(_set_attribute)
def _note_patch(edits, owner, name, value):
    if isinstance(owner, type | types.ModuleType):
        token = object()
        _patches[token] = owner, name, vars(owner).get(name, _ABSENT), value
        edits.on_undo(lambda: _patches.pop(token))
    _set_attribute(edits, owner, name, value)


@functools.wraps(_register)
def _note_kernel(library, name, kernel, *args, **kwargs):
    if library.ns == "aten" and getattr(kernel, "__module__", "").startswith("hyperacc"):
        _kernels.setdefault(library, []).append(((name, kernel, *args), kwargs))
    _register(library, name, kernel, *args, **kwargs)


Edits.set_attribute, torch.library.Library.impl = _note_patch, _note_kernel


@contextlib.contextmanager
def _without_patch(token):
    owner, name, before, ours = _patches[token]
    is_in_place = vars(owner).get(name) is ours
    if is_in_place and before is _ABSENT:
        delattr(owner, name)
    elif is_in_place:
        setattr(owner, name, before)
    try:
        yield
    finally:
        if is_in_place and token in _patches:
            setattr(owner, name, ours)


@contextlib.contextmanager
def _without_kernels(library):
    library.m.reset()
    torch.library._impls.difference_update(library._op_impls)
    try:
        yield
    finally:
        if library.m is not None:  # else it has been destroyed meanwhile
            for args, kwargs in _kernels[library]:
                _register(library, *args, **kwargs)


@contextlib.contextmanager
def unpatched():
    with contextlib.ExitStack() as stack:
        for token in reversed(list(_patches)):
            stack.enter_context(_without_patch(token))
        for library in list(_kernels):
            if library.m is not None:
                stack.enter_context(_without_kernels(library))
        yield
