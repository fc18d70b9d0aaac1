"""One bar for all the jobs of a run, which moves by forward passes."""

from tqdm import tqdm

from rvbench.core.progress import progress_bar
from rvbench.evaluation.engine.task import Job


class Progress:
    def __init__(self) -> None:
        self.total = 0
        self._bar: tqdm | None = None

    def advance(self, job: Job, passes: int) -> None:
        """A job moves the bar no further than it was expected to."""
        if not job.passes:
            return
        if self._bar is None:
            self._bar = progress_bar(job.label, self.total)
        passes = min(passes, job.passes)
        job.passes -= passes
        self._bar.total = self.total
        self._bar.set_description_str(job.label, refresh=False)
        self._bar.update(passes)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
