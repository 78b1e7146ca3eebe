"""A library that has renamed what seqplan overrides is refused by name. The other tests run the real ones."""

from types import SimpleNamespace

import pytest

from runtime.adapters.trainers.internals import require_names


def test_a_missing_name_is_refused_with_the_tested_release():
    accelerator = SimpleNamespace(_models=[], _optimizers=[], _schedulers=[])
    with pytest.raises(ValueError, match=r"has no _dataloaders.*Install accelerate==1\.16"):
        require_names(accelerator, "accelerate")
