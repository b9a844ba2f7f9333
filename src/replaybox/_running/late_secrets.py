"""Go over what a run has stored once more, for the secrets that were named only after it was written."""

from replaybox._cassette.lines import from_json, to_json
from replaybox._data.settings import RECORDING
from replaybox._files import read_if_present
from replaybox._running.task_contexts import TaskContexts
from replaybox._runs.store import TRIALS, VALUES, Run, RunInfo


def hide_late_secrets(run: Run, contexts: TaskContexts) -> RunInfo:
    """Rewrite the files that hold a secret, once no trial is running. Returns the run's info as it is now stored."""
    secrets, info = contexts.secrets, run.info
    for task in info.tasks:
        stored = b"".join(run.lines(task.id)) if contexts.mode == "live" else read_if_present(contexts.path(task.id))
        secrets.look_for(stored, task.prompt)
    if not secrets.learned:
        return info
    prompts = secrets.conceal([task.prompt for task in info.tasks])
    tasks = tuple(task.model_copy(update={"prompt": text}) for task, text in zip(info.tasks, prompts, strict=True))
    run.save_info(info.model_copy(update={"tasks": tasks, "label": secrets.conceal(info.label)}))
    for part in run.parts:
        if any(secrets.appear_in(read_if_present(part.folder / name)) for name in (TRIALS, VALUES)):
            records = map(from_json, part.lines())
            lines = [to_json({**secrets.conceal(record), "task": record["task"]}) + b"\n" for record in records]
            part.replace_trials(lines)
    for task in info.tasks if contexts.mode in RECORDING else ():
        if secrets.appear_in(read_if_present(path := contexts.path(task.id))):
            contexts.load(path).close(finished=False)
    return run.info
