"""Conversion to and from the formats of Hugging Face `transformers` and llama.cpp."""
