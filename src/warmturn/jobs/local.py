"""Runs a job on a model in this process."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from warmturn.api.config import GenerationConfig
from warmturn.api.llm import LLM
from warmturn.api.outputs import Output
from warmturn.errors import InputError, WarmturnError
from warmturn.jobs.journal import NUMERICS
from warmturn.jobs.prompts import Request
from warmturn.jobs.task import Numbered, Outcomes, Task, raw_result


class LocalRunner:
    def __init__(self, llm: LLM, task: Task) -> None:
        self._llm = llm
        self._task = task
        if task.adapter is not None and task.adapter not in llm.adapters:
            llm.load_adapter(task.adapter, task.adapter)

    def check(self) -> None:
        brief = self._task.config_for(0)
        brief.max_new_tokens, brief.min_new_tokens = 1, None
        run = self._llm.generate if self._task.raw else self._llm.infer
        prompt: Any = "Hi" if self._task.raw else {"query": "Hi"}
        run([prompt], brief, **self._options())

    def settings(self) -> dict[str, Any]:
        llm, options = self._llm, self._llm.options
        names = ("backend", "dtype", "quantization", "max_model_len")
        return {
            "the model's weights": llm.fingerprint,
            "the model's config": llm.config_id,
            "the model's tokenizer or template": llm.text.fingerprint,
            "adapter contents": dict(sorted(llm.adapters.items())) or None,
            **{name: getattr(options, name) for name in names},
            NUMERICS: llm.numerics_id,
        }

    def _options(self) -> dict[str, Any]:
        task = self._task
        if task.raw:
            return {"adapter": task.adapter}
        return {
            "adapter": task.adapter,
            "chat_template_kwargs": task.chat_template_kwargs,
            "truncation_strategy": task.truncation_strategy,
        }

    def run(self, requests: Numbered) -> Outcomes:
        numbers: dict[int, int] = {}  # Of the rows under way, by their place in the call.
        refused: dict[int, WarmturnError] = {}

        def items() -> Iterator[Any]:
            for place, (number, request) in enumerate(requests):
                numbers[place] = number
                if error := self._refusal(request):
                    refused[place] = error
                yield request["query"] if self._task.raw else request

        def config(place: int) -> GenerationConfig:
            if place in refused:
                raise refused.pop(place)
            return self._task.config_for(numbers[place])

        run = self._llm.generate_each if self._task.raw else self._llm.infer_each
        with closing(run(items(), config, **self._options())) as outcomes:
            for place, outcome in outcomes:
                result = raw_result(outcome) if isinstance(outcome, Output) else outcome
                yield numbers.pop(place), result

    def _refusal(self, request: Request) -> InputError | None:
        """A row may choose among the adapters given, but a data file never loads one."""
        name = request.get("adapter")
        if name is None or name == self._task.adapter:
            return None
        if self._task.raw:
            return InputError("With --raw, a row cannot choose its adapter. Use --adapter.")
        if not isinstance(name, str) or name not in self._llm.adapters:
            return InputError(f"No adapter is named {name!r:.80}. Give --lora-modules NAME=PATH.")
        return None
