"""OpenAI's API over an engine, apart from any transport; and MLC-LLM's Python interface."""
