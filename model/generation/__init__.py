"""Text generation behind `Storyteller`: the engines, batched decoding and per-sequence state."""
