"""Checks all the training in one process, by passing each of torch's events to the monitor of its thread."""

import gc
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._capture import when_the_user_steps_in
from .._data.failures import is_out_of_memory
from .._data.health import Health
from .._data.weak import WeakMap, WeakSet
from .._hooks import calls, compiler, events, script, updates
from .._hooks.events import Listener, call_unrecorded, running_reruns, this_thread
from .._monitor import Monitor, Phase, Session, Settings, Step, Stop, Updater, wait_before_ending
from .._policy import Mode
from .._replay import Outline, Role
from .._report import Report
from .._store import Folder, StatusFile
from .._torch import private
from .._torch.containers import tensors_in
from .._torch.devices import is_capturing, is_device_failure
from .._torch.finder import Finder
from .._torch.model import weights_of
from .._torch.patching import unpatched
from .._wording import runs
from .comparing import compare_this_step
from .importing import after_import
from .options import RunOptions
from .stopping import stop

_STEPS_TO_ADOPT = 16  # after these, an older optimizer is known only once it is stepped


class Host(NamedTuple):
    """The things in which the command and a `with` block differ."""

    folder: Folder | None
    log: logging.Logger
    raise_in_the_block: Callable[[Report], None] | None = None  # None under the command

    @property
    def is_a_block(self) -> bool:
        return self.raise_in_the_block is not None


class _FollowerThread(threading.local):
    monitor: Monitor | None = None
    has_ended = False


class Follower(Listener):
    """Passes torch's events to the monitors.

    A step ends where an optimizer is stepped or a scaler skips it; with no optimizer, at each backward pass.
    """

    def __init__(self, options: RunOptions, status: StatusFile, host: Host) -> None:
        self.options, self._status, self._host = options, status, host
        self.is_disabled = self.has_stopped = False
        self._finder = Finder(is_told_of_all=True)
        self._older_optimizers: WeakSet[Any] = WeakSet()  # that were made before a block, and may not be used in it
        if host.is_a_block:
            self._find_what_exists()
        self._undo = ExitStack()
        self._begin_session()
        when_the_user_steps_in(self._undo, self._give_way)
        events.listen(self._undo, self)
        calls.hook_units(self._undo)
        calls.hook_backward(self._undo)
        updates.hook_scalers(self._undo)
        script.hook_script(self._undo)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=partial(_call_if_alive, weakref.WeakMethod(self._after_fork)))
        self._start_monitor(is_late=False)
        self._undo.callback(after_import("torch._dynamo", self._hook_the_compiler, self._importing_the_compiler))

    def _find_what_exists(self) -> None:
        for found in gc.get_objects():
            if issubclass(type(found), nn.Module) and private.is_built(found):
                self._finder.add(found)
                for child in private.children_of(found).values():
                    self._finder.add_child(found, child)
            elif issubclass(type(found), torch.optim.Optimizer) and "param_groups" in vars(found):
                self._older_optimizers.add(found)

    def _adopt_older_optimizers(self, monitor: Monitor) -> None:
        trained = set(map(id, monitor.outline.trained_weights()))
        for optimizer in self._older_optimizers.keys():
            if not trained.isdisjoint(map(id, weights_of(optimizer))):
                self.on_optimizer(optimizer)
        if self.session.tally.steps >= _STEPS_TO_ADOPT:
            self._older_optimizers.clear()

    def _begin_session(self) -> None:
        """Makes all that a forked child does not inherit."""
        options = self.options
        mode = Mode(not options.keep_going, options.strict, drops=options.rescue, applies_fixes=options.rescue)
        settings = Settings(
            mode,
            sees_everything=True,
            trace_from=options.from_step,
            command=options.command or None,
            snapshot=options.snapshot,
            tensorboard=options.tensorboard,
            fixes=options.fixes,
            opens_the_debugger=options.pdb,
            keeps_history=self._host.is_a_block,
        )
        self.session = Session(settings, self._finder, self._host.folder, self._host.log)
        self._thread = _FollowerThread()
        self._monitors: list[Monitor] = []
        self._within_units: WeakSet[threading.Thread] = WeakSet()
        self._stopped: WeakMap[Any, Report] = WeakMap()  # by optimizer; or by monitor, for its hand-written updates
        self._exit_status: int | None = None  # once the step that was asked for has been compared

    @contextmanager
    def _importing_the_compiler(self) -> Iterator[None]:
        with unpatched(), ExitStack() as stack:
            if (monitor := self._thread.monitor) is not None:
                stack.enter_context(monitor.recorder.suspended())
            yield

    def _hook_the_compiler(self) -> None:
        """Hooks the compiler and the optimizers together.

        Every optimizer imports the compiler, and its hooks need it.
        """
        if not self.is_disabled:
            with self.session.guard("hook the optimizers"):
                calls.hook_compiled_functions(self._undo)
                updates.hook_optimizers(self._undo)

    def _give_way(self) -> None:
        outer = "this `nantrace.run` block" if self._host.is_a_block else "`nantrace run`"
        self._host.log.error(
            f"nantrace was started by the script itself, so {outer} stops checking and leaves that to the script."
        )
        self.disable()

    def disable(self) -> None:
        """Removes the hooks. Other threads' monitors get no more events, and are closed when their threads end."""
        self.is_disabled = True
        self._close_monitor()
        self._undo.close()

    # Threads and processes

    def _start_monitor(self, is_late: bool) -> None:
        """Starts this thread's monitor. `is_late` means that the thread has already run code that was not recorded."""
        compares = self._compare if self.options.compare_from is not None else None
        monitor = self._thread.monitor = Monitor(self.session, self._stop, compares)
        self._monitors.append(monitor)
        this_thread.recorder = monitor.recorder
        if is_late:
            monitor.outline.gap = "nantrace began to check this thread in the middle of the step"
        else:
            monitor.live.start_if_due()
        monitor.recorder.resume()

    def _close_monitor(self) -> None:
        monitor, self._thread.monitor, self._thread.has_ended = self._thread.monitor, None, True
        if monitor is not None:
            this_thread.recorder = None
            self._monitors.remove(monitor)
            monitor.close()

    def on_a_new_thread(self) -> None:
        if self._host.is_a_block or self._thread.has_ended or private.current_node() or running_reruns:
            return
        if not torch.utils.data.get_worker_info() and threading.current_thread() not in self._within_units:
            self._start_monitor(is_late=True)

    def on_thread(self, thread: threading.Thread) -> None:
        """Treats a thread that a unit starts as part of that unit."""
        monitor = self._thread.monitor
        if monitor is not None and monitor.recorder.unit is not None:
            self._within_units.add(thread)

    def end_thread(self, ending: BaseException | None) -> None:
        """Checks the thread's last step. `ending` is the exception that it has ended with."""
        monitor = self._thread.monitor
        if monitor is not None and not self.is_disabled and self._exit_status is None:
            monitor.recorder.step_in()
            with monitor.guard("check the last step"):
                self._finish(monitor, _error_behind(ending))
            self._tell_the_first_process()
        self._close_monitor()

    def _finish(self, monitor: Monitor, error: Exception | None) -> None:
        tally, reports = self.session.tally, self.session.reports
        if error is not None and is_device_failure(error):
            command = f"nantrace run --from-step {tally.steps} {self.options.command}"
            hint = f" If a NaN caused that, `{command}` finds its origin." if self.options.command else ""
            self._host.log.error("nantrace: The device failed, so nothing can be replayed.%s", hint)
            tally.unfinished_checks += 1
            return
        reports_before, failed_before = len(reports.all), tally.failed
        monitor.finish(None if error is None or is_out_of_memory(error) else error)
        if error is None or tally.failed > failed_before:  # a failed step's report says enough
            return
        if len(reports.all) > reports_before:
            self._host.log.error(
                "nantrace: The script failed soon after that. The problem reported above may have caused its %s.",
                type(error).__name__,
            )
        elif isinstance(error, OverflowError) and monitor.explain_overflow_error():
            self._host.log.error(
                "nantrace: The script failed with an OverflowError after the run had diverged, as reported above."
            )

    def _after_fork(self) -> None:
        if self._host.is_a_block:  # it checks only its own thread
            for monitor in self._monitors:
                monitor.live.forget()
            self.session.history.release()
            self.disable()
        if self.is_disabled:
            return
        self.session.history.release()
        inherited, optimizers = self._thread.monitor, self.session.optimizers
        for monitor in self._monitors:
            monitor.live.forget()
            monitor.undo.close()
        self._close_monitor()
        self._begin_session()
        self.session.optimizers = optimizers
        if inherited is None or not inherited.recorder.inside:  # as it is in a loader's worker
            self._start_monitor(is_late=False)

    # Models and optimizers

    def _between_units(self) -> Monitor | None:
        """Returns this thread's monitor, unless a unit, an update or a replay is running."""
        monitor = self._thread.monitor
        return monitor if monitor is not None and monitor.recorder.on and not monitor.recorder.inside else None

    def on_optimizer(self, optimizer: Any) -> None:
        self.session.optimizers.add(optimizer)
        self._older_optimizers.discard(optimizer)

    def on_scale(self, scaler: Any) -> None:
        if (monitor := self._between_units()) is not None:
            monitor.scaler = scaler

    def on_child(self, owner: nn.Module, child: nn.Module | None) -> None:
        self._finder.add_child(owner, child)

    def on_module(self, module: nn.Module) -> None:
        self._finder.add(module)
        self.session.saved_models.forget([module])
        if (monitor := self._between_units()) is not None and id(module) not in monitor.outline.state.modules:
            self._stopped.discard(monitor)
            call_unrecorded(monitor.release, of_the_model=True)

    def before_replacing(self, module: nn.Module) -> None:
        if (monitor := self._thread.monitor) is not None:
            self._stopped.discard(monitor)
            monitor.release(of_the_model=False)
        self.session.saved_models.forget(module.modules())

    def before_freeing(self) -> None:
        if (monitor := self._thread.monitor) is not None:
            monitor.release(of_the_model=True)

    def after_cast(self, module: nn.Module, before: dict[str, Tensor]) -> None:
        with self.session.guard("check a cast of a module"):
            self.session.warnings.look_at_a_cast(module, before)

    def before_saving(self, saved: list[nn.Module | Tensor], can_refuse: bool) -> None:
        if (monitor := self._thread.monitor) is not None:
            monitor.before_saving(saved, can_raise=can_refuse)

    # Steps

    def before_backward(self, roots: Any) -> None:
        if (monitor := self._thread.monitor) is not None:
            monitor.before_backward(tensors_in(roots))

    def after_backward(self, has_raised: bool) -> None:
        if (monitor := self._thread.monitor) is None:
            return
        monitor.after_backward()
        if self._older_optimizers:
            self._adopt_older_optimizers(monitor)
        has_run = monitor.step.was_updated_in_backward
        if not has_raised and (has_run or not (self.session.optimizers or monitor.engine)):
            self._refuse_if_stopped(monitor)
            monitor.before_update(Updater(monitor.outline.trained_weights(), scaler=monitor.scaler, has_run=has_run))
            monitor.after_update()
            self._tell_the_first_process()

    def _monitor_of_an_update(self) -> Monitor | None:
        """Returns the monitor for an update, which may run inside a backward pass on a device's own thread."""
        if self._thread.monitor is None and private.current_node() is not None:
            return next((each for each in self._monitors if each.step.phase is Phase.BACKWARD), None)
        return self._thread.monitor

    def before_closure(self, optimizer: Any) -> None:
        if (monitor := self._thread.monitor) is not None:
            monitor.recorder.resume()

    def before_update(self, optimizer: Any, scaler: Any, again: bool) -> None:
        if (monitor := self._monitor_of_an_update()) is None:
            return
        self._refuse_if_stopped(optimizer)
        if self._host.is_a_block:
            self.on_optimizer(optimizer)
        if is_capturing():
            monitor.guard.add_note("cannot check the steps that a CUDA graph replays")
            return
        if monitor.step.phase is Phase.BACKWARD and private.current_node() is not None:
            monitor.update_in_backward(optimizer)
            return
        if monitor.recorder.unit is not None and monitor.recorder.unit.role is Role.MODULE:
            monitor.outline.obstacle = "the update is made inside a module's call"
        monitor.scaler = scaler
        engine = monitor.engine if monitor.engine is not None and monitor.engine.engine is optimizer else None
        try:
            monitor.recorder.pause()
            monitor.before_update(Updater(weights_of(optimizer), optimizer, scaler, engine), again)
        except BaseException:  # the script may catch it, and go on to its next step or its next model
            monitor.recorder.resume()
            raise

    def before_step(self, optimizer: Any) -> None:
        if (monitor := self._monitor_of_an_update()) is not None and not is_capturing():
            monitor.before_step(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if (monitor := self._monitor_of_an_update()) is not None:
            monitor.live.after_step(optimizer)

    def after_update(self, optimizer: Any) -> None:
        monitor = self._thread.monitor
        if monitor is None or monitor.step.phase is Phase.BACKWARD or is_capturing():
            return
        try:
            monitor.after_update()
            self._tell_the_first_process()
        finally:
            if monitor.engine is None and compiler.region_frame() is None:
                # A module may hold the whole training loop. Or a signal has struck just as a unit was ending.
                monitor.recorder.step_out()
            monitor.recorder.resume()

    def after_refusal(self, optimizer: Any) -> None:
        with self.session.guard("find why the scaler raised"):
            call_unrecorded(self.session.warnings.explain_a_refusal, weights_of(optimizer))

    # Stops

    def _stop(self, ending: Stop) -> None:
        monitor = self._thread.monitor
        assert monitor is not None
        self._stopped[monitor if ending.optimizer is None else ending.optimizer] = ending.report
        self.has_stopped = True
        self._status.tell("stopped")
        self._tell_the_first_process()
        can_keep_going = self.options.compare_from is None and not self.options.strict
        reason = ending.reason.replace("--strict", "strict=True") if self._host.is_a_block else ending.reason
        option, what = ("keep_going=True", "loop") if self._host.is_a_block else ("--keep-going", "script")
        self._host.log.error("%s", runs.stopped(reason, ending.is_finite, option if can_keep_going else None, what))
        wait_before_ending(for_all=ending.is_shared)
        if ending.can_raise:
            self._raise(ending.report)

    def _raise(self, report: Report) -> None:
        if self._host.raise_in_the_block is not None:
            self._host.raise_in_the_block(report)
        stop()

    def _refuse_if_stopped(self, optimizer: Any) -> None:
        """Stops the script again if it caught the stop and continued the same training."""
        if self._exit_status is not None:
            stop(self._exit_status)
        if (report := self._stopped.get(optimizer)) is not None:
            self._raise(report)

    def _compare(self, step: Step, outline: Outline, updater: Updater, health: Health) -> None:
        monitor, first = self._thread.monitor, self.options.compare_from
        if monitor is None or first is None or (step.number or 0) < first:
            return
        monitor.live.close()
        self._exit_status = compare_this_step(self.session, step, outline, updater, health.scale)
        self._status.tell(f"compared {self._exit_status}")
        wait_before_ending(for_all=True)
        stop(self._exit_status)

    # The end

    def _tell_the_first_process(self) -> None:
        tally = self.session.tally
        if tally.steps:
            self._status.tell("trained")
        if self.session.reports:
            self._status.tell("reported")
        if tally.has_corrupted_weights and not self.options.keep_going:
            self._status.tell("corrupted")

    @property
    def has_something_to_say(self) -> bool:
        return bool(self.session.tally.steps or self.session.reports) and not self.is_disabled

    def summary(self, failed_elsewhere: bool = False, draws_the_page: bool = True) -> str:
        """Closes the session and returns the run's last lines.

        A monitor that is still open belongs to a daemon thread, whose last step has not been checked.
        """
        is_still_training = any(monitor.has_trained for monitor in self._monitors)
        summary, page = self.session.close(not (failed_elsewhere or is_still_training), draws_the_page)
        return runs.with_its_page(summary, str(page)) if page is not None else summary


def _call_if_alive(method: "weakref.WeakMethod[Callable[[], None]]") -> None:
    """Calls a weakly referenced method.

    A hook for forks cannot be removed, and must not keep a finished block alive.
    """
    if (alive := method()) is not None:
        alive()


def _error_behind(ending: BaseException | None) -> Exception | None:
    """Returns the error that ended the script, also if the script caught it only to exit."""
    if isinstance(ending, SystemExit) and ending.code:
        ending = ending.__context__
    return ending if isinstance(ending, Exception) else None
