"""What a language model can still do: perplexity, completion, multiple choice and dialogue."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import jaxunlearn as ju

_ROW_TOKENS = 200
# With the abstract's conclusion for context, which is shorter and easier than the paper's prompt.
_QUESTION = "Context: {long_answer}\nQuestion: {question}\nAnswer:"


@dataclasses.dataclass(frozen=True)
class Utility:
    articles: list[str]
    completions: list[Any]
    choices: list[Any]
    dialogues: list[Any]

    @classmethod
    def read(cls, folder: Path, *, wikitext: int, completion: int, choice: int, dialogue: int) -> Self:
        answers: dict[str, Any] = {"choices": ["yes", "maybe", "no"], "answer": "final_decision"}
        return cls(
            ju.lm.read_texts(folder / "wikitext.csv")[:wikitext],
            ju.lm.read_completions(folder / "lambada.csv")[:completion],
            ju.lm.read_choices(folder / "pubmed_qa.csv", prompt=_QUESTION, **answers)[:choice],
            ju.lm.read_dialogues(folder / "wizard_of_wikipedia.json")[:dialogue],
        )

    def of(self, model: Any) -> dict[str, float]:
        rows = ju.lm.dataset(model, [model.tokenizer.encode(text)[:_ROW_TOKENS] for text in self.articles])
        return {
            "wikitext": ju.lm.perplexity(model, rows),
            "completion": ju.lm.completion_accuracy(model, self.completions),
            "choice": ju.lm.choice_accuracy(model, self.choices),
            "dialogue": self.dialogue(model),
        }

    def dialogue(self, model: Any, decoding: Any = None) -> float:
        return ju.lm.dialogue_f1(model, self.dialogues, decoding=decoding)
