"""The checkpoints of one training as subjects. They are loaded in turns, since hundreds would not fit in memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rvbench.catalogue.setup import Setup
from rvbench.catalogue.subjects import loaded, suited
from rvbench.core.errors import UserError
from rvbench.defaults import RUN_IMAGES
from rvbench.evaluation.engine.models import Subject
from rvbench.models.series import epochs_of


class Series:
    def __init__(self, setup: Setup) -> None:
        given, files = setup.options, setup.weight_files
        if given["name"] or given["save_adv"] or given["show"] or given["robustbench"]:
            raise UserError(
                "--name, --save-adv, --show and --robustbench are for one checkpoint. Give --weights one file."
            )
        self.setup, self.epochs = setup, dict[str, int | None]()  # by the name of each model that has been loaded
        self._epochs, self._names = dict(zip(files, epochs_of(files), strict=True)), Counter[str]()
        size = 16 if given["workers"] or given["ray_address"] else 1  # each turn starts the workers anew
        self.turns = [files[start : start + size] for start in range(0, len(files), size)]
        setup.methods  # noqa: B018 (refuses a mistake before any file is read)
        self._require_one_that_works(files)

    def subject(self, file: Path) -> Subject:
        setup = self.setup
        named = loaded(setup, setup.models[0], file)
        self._names[named.name] += 1
        if (count := self._names[named.name]) > 1:
            named = replace(named, name=f"{named.name} #{count}")
        subject = suited(setup, named, RUN_IMAGES, replace(setup.inputs, allow_low_accuracy=True))
        self.epochs[str(subject)] = self._epochs[file]
        return subject

    def _require_one_that_works(self, files: Sequence[Path]) -> None:
        """An early checkpoint may be near guessing. If all are, the model is loaded or fed wrongly."""
        setup, errors = self.setup, []
        for file in reversed(files):
            try:
                suited(setup, loaded(setup, setup.models[0], file), RUN_IMAGES, setup.inputs)
                return
            except UserError as error:
                errors.append(str(error))
        raise UserError(errors[0])
