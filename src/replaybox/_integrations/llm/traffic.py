"""What one trial and its model have said to each other."""

from dataclasses import dataclass, field

from replaybox._integrations.llm.script import Script
from replaybox._trial.running_trial import TrialLocal
from replaybox._values import Json


@dataclass
class ModelTraffic:
    """The model's side of a trial, as its stored record needs it."""

    script: Script | None = None
    """The stored trial that this one plays back."""
    exchanges: list[Json] = field(default_factory=list)
    model_name: str | None = None
    model_outage: str | None = None
    """How the provider failed, if the latest request did."""
    tokens: dict[str, int] = field(default_factory=lambda: {"input": 0, "output": 0})


MODEL_TRAFFIC = TrialLocal(lambda trial: ModelTraffic())
