"""The loop that runs tasks, and hands their jobs to a pool."""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch

from rvbench.evaluation.engine.progress import Progress
from rvbench.evaluation.engine.task import Failure, Job, NeedFailed, Steps, Task
from rvbench.execution.pool import Pool
from rvbench.execution.workers import IN_PROCESS, Workers
from rvbench.records.schema import PlannedJob
from rvbench.records.store import Store


class Engine:
    """A failure ends its own task and those that need it, and nothing else.

    In a dry run the tasks take the same steps, but add a row to `plan` in place of their jobs, and store nothing.
    """

    def __init__(self, store: Store, workers: Workers = IN_PROCESS, *, is_dry: bool = False) -> None:
        self.store, self.workers, self.is_dry = store, workers, is_dry
        self.plan: list[PlannedJob] = []
        self.shared: dict[Any, Any] = {}  # what tasks that do not know each other have in common, such as a training
        # Until the count is set, MKL may use fewer threads than it says, and then sums in another order than a worker.
        torch.set_num_threads(torch.get_num_threads())

    def run(self, tasks: Iterable[Task]) -> list[Failure]:
        """What a task enters on `held`, such as a model in evaluation mode, is handed back when all have ended."""
        self._failures: list[Failure] = []
        self._steps: dict[Task, Steps] = {}
        self._ready: deque[tuple[Task, list[Task]]] = deque((task, []) for task in tasks)  # with what it waited for
        self._waiting: dict[Task, list[tuple[Task, list[Task], set[Task]]]] = defaultdict(list)
        self._queue: deque[Job] = deque()
        import_path = list(sys.path)
        with ExitStack() as self.held, closing(Progress()) as self.progress:
            self._take_steps()
            if self._queue:  # a read-only store may still answer
                self.store.require_writable()
                with closing(self.workers.pool(import_path)) as pool:
                    self._run_jobs(pool)
        return self._failures

    def planned(self) -> list[PlannedJob]:
        """Trainings come first. Each has the `n` and the `seed` of the measurement that first needed it."""
        rows: list[Any] = []
        sample: dict[str, Any] = {"n": None, "seed": None}
        for row in reversed(self.plan):
            rows.insert(0, {**sample, **row})
            sample = {name: rows[0][name] for name in sample}
        return sorted(rows, key=lambda row: row["job"] != "train")

    def _run_jobs(self, pool: Pool) -> None:
        # Trainings expect no passes. They go first, because they take longest.
        self._queue = deque(sorted(self._queue, key=lambda job: job.passes > 0))
        running: dict[Future, Job] = {}
        while self._queue or running:
            while self._queue and len(running) < pool.window:
                job = self._queue.popleft()
                running[pool.start(job.work, job.save, partial(self.progress.advance, job))] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job = running.pop(future)
                job.result = future.result()
                self.progress.advance(job, job.passes)
                self._end(job, job.result if isinstance(job.result, Exception) else None)
            self._take_steps()

    def _take_steps(self) -> None:
        """Depth first, so that jobs and the rows of a dry run come in the order of the plan."""
        while self._ready:
            task, awaited = self._ready.popleft()
            if task.has_ended or (task in self._steps and not awaited):
                continue
            try:
                self._wait(task, self._step(task, awaited))
            except StopIteration:
                if not self.is_dry:
                    task.keep()
                self._end(task, None)
            except Exception as error:  # a user's model or attack can raise anything
                if not isinstance(error, NeedFailed):
                    self._failures.append(Failure(str(task), error))
                self._end(task, error)

    def _step(self, task: Task, awaited: list[Task]) -> list[Task]:
        """Go on until the task waits for something that has not ended."""
        if task not in self._steps:
            self._steps[task] = task.steps(self)
        while all(each.has_ended for each in awaited):
            errors = [
                each.error if isinstance(each, Job) else NeedFailed() for each in awaited if each.error is not None
            ]
            awaited = list(self._steps[task].throw(errors[0]) if errors else next(self._steps[task]))
        return awaited

    def _wait(self, task: Task, awaited: list[Task]) -> None:
        left = [each for each in dict.fromkeys(awaited) if not each.has_ended]
        waiter = task, awaited, set(left)
        for each in left:
            self._waiting[each].append(waiter)
            if isinstance(each, Job):
                self.progress.total += each.passes
                self._queue.append(each)
        self._ready.extendleft((each, []) for each in reversed(left) if not isinstance(each, Job))

    def _end(self, task: Task, error: Exception | None) -> None:
        task.has_ended, task.error = True, error
        self._steps.pop(task, None)
        for waiter, awaited, left in reversed(self._waiting.pop(task, [])):
            left.remove(task)
            if not left:
                self._ready.appendleft((waiter, awaited))
