"""Text to tokens and back: tokenizers, stop strings and grammars."""
