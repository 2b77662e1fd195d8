"""Locks and random generators that work in a child process, whatever other threads did while it was made."""

from __future__ import annotations

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

T = TypeVar("T")

_PATIENCE = 0.02  # Seconds for which a fork waits for one lock while it holds others.

_registry_lock: Any = threading.RLock()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()  # Its `held` lists the locks that this thread has taken for its fork.
_children = 0  # How many processes this one and its ancestors have started.
_lineage: tuple[int, ...] = ()  # What that count was at each fork that led to this process.


def locked(lock: Any, function: Callable[..., T], /, *args: Any) -> T:
    """Call a function while holding a lock. It is on one line, so that no interrupt can come before the release."""
    with lock: return function(*args)  # fmt: skip  # noqa: E701


def fork_safe_lock() -> Any:
    """A reentrant lock that no other thread holds at a fork. So the child finds it free, and what it guards whole."""
    lock = threading.RLock()
    locked(_registry_lock, _locks.add, lock)
    return lock


class ProcessGenerator:
    """A random generator that has another stream in each child process.

    A child's stream follows from the parent's state, and from how many children the parent has started since it made
    this object. So a seeded program draws the same in every run.
    """

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._origin = len(_lineage), _children  # Of the process that the generator belongs to.

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> ProcessGenerator:
        generator = np.random.default_rng(0)
        generator.bit_generator.state = state
        return ProcessGenerator(generator)

    def get(self) -> Generator:
        """The generator of this process."""
        depth, children = self._origin
        if depth != len(_lineage):
            generator = self._for_child([number - children for number in _lineage[depth:]])
            self._generator, self._origin = generator, (len(_lineage), _lineage[-1])
        return self._generator

    def state(self) -> Mapping[str, Any]:
        """Its state or, in a pickle that `multiprocessing` sends to another process, a new stream for that process."""
        global _children
        generator = self.get()
        if _is_pickling_for_another_process():
            _children += 1
            generator = self._for_child([_children - self._origin[1]])
        return generator.bit_generator.state

    def _for_child(self, numbers: list[int]) -> Generator:
        state = self._generator.bit_generator.state["state"]
        return np.random.default_rng(np.random.SeedSequence([state["state"], state["inc"]], spawn_key=numbers))


def _is_pickling_for_another_process() -> bool:
    """Whether `multiprocessing` is pickling: to spawn a child, or for a pool, a queue or a pipe."""
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "multiprocessing.reduction" in callers


def _before_fork() -> None:
    """Take every lock. If one stays busy, its holder may need another, so start again with that one first."""
    global _children
    held = _forking.held = []
    busy = _registry_lock
    while busy is not None:
        _release(held)
        busy.acquire()
        held.append(busy)
        busy = _take_all([_registry_lock], held) or _take_all(list(_locks), held)
    _children += 1


def _take_all(locks: list[Any], held: list[Any]) -> Any:
    """Add these locks to those that are held. It stops at one that stays busy, and gives that."""
    for lock in locks:
        if not lock.acquire(timeout=_PATIENCE):
            return lock
        held.append(lock)
    return None


def _release(held: list[Any]) -> None:
    while held:
        held.pop().release()


def _after_fork_in_child() -> None:
    global _lineage
    _lineage = (*_lineage, _children)
    _forking.held = []
    for lock in (_registry_lock, *_locks):
        lock._at_fork_reinit()  # As the standard library does: threads that waited for it are gone.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _release(_forking.held), after_in_child=_after_fork_in_child
    )
