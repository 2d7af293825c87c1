"""Ways to guess the next tokens. A drafter never decides output."""
