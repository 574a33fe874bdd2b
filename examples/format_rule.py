"""A reward function in TRL's form, which scores a whole batch: is the answer one short sentence?

python step3_ppo.py --data_path prompts.jsonl --actor_model_name_or_path NAME \
    --reward_fn examples/format_rule.py:one_short_sentence
"""

import re
from typing import Any

# A line break, or a closing mark with more text after it. The point in 3.5 is not one; that in "Dr. Lee" is.
SENTENCE_BREAK = re.compile(r"[\r\n!?]|(?<!\d)\.|\.(?!\d)")


def one_short_sentence(prompts: list[str], completions: list[str], **columns: list[Any]) -> list[float]:
    """1.0 for a single sentence of 3 to 12 words that ends with a full stop, else 0.0."""
    return [float(_is_short_sentence(text.strip())) for text in completions]


def _is_short_sentence(text: str) -> bool:
    words = [word for word in text.split() if re.search(r"\w", word)]  # or the actor could learn ", , ,."
    return 3 <= len(words) <= 12 and text.endswith(".") and not SENTENCE_BREAK.search(text[:-1])
