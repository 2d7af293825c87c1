"""Text to tokens and back: tokenizers, prompts, grammars, stop strings and replies."""
