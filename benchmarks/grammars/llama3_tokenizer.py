"""Convert Llama 3's tokenizer, as the `llama-models` package ships it, to a transformers folder.

pip install --no-deps llama-models
python -m benchmarks.grammars.llama3_tokenizer .../llama_models/llama3/tokenizer.model FOLDER
"""

import argparse

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

_NUM_SPECIAL_TOKENS = 256
_NAMED_TOKENS = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}


def convert(model_file: str) -> PreTrainedTokenizerFast:
    """The 128,000 ordinary tokens of `model_file`, then Llama 3's 256 special ones."""
    reserved = (f"reserved_special_token_{number}" for number in range(_NUM_SPECIAL_TOKENS))
    special = [f"<|{_NAMED_TOKENS.get(index) or next(reserved)}|>" for index in range(_NUM_SPECIAL_TOKENS)]
    backend = TikTokenConverter(vocab_file=model_file, extra_special_tokens=special).converted()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")


def main() -> None:
    parser = argparse.ArgumentParser(description="Convert Llama 3's tokenizer.model to a transformers folder.")
    parser.add_argument("model_file")
    parser.add_argument("folder")
    args = parser.parse_args()
    convert(args.model_file).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
