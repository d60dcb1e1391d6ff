"""A query's tokens, from the tokenizer in a backbone's folder."""

from pathlib import Path

from egocache.errors import EgocacheError

TOKENIZER_FILES = ("tokenizer_config.json", "vocab.json", "merges.txt")
FIRST_CONTROL_TOKEN = 151643


def tokenize(folder: Path, text: str) -> list[int]:
    if not text:
        return []
    if not any((folder / name).is_file() for name in ("vocab.json", "tokenizer.json")):
        raise EgocacheError(f"{folder}: --query needs the tokenizer's files ({', '.join(TOKENIZER_FILES)})")
    from transformers import Qwen2Tokenizer  # it takes seconds, and most extractions have no query

    ids = Qwen2Tokenizer.from_pretrained(folder)(text, add_special_tokens=False)["input_ids"]
    if max(ids, default=0) >= FIRST_CONTROL_TOKEN:
        raise EgocacheError(f"--query {text!r}: holds one of the model's control tokens; give plain text")
    return list(ids)
