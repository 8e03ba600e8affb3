"""GGUF files: a config, a tokenizer and weights in one, in llama.cpp's terms."""
