"""Images: reading them safely, and what each family makes of them."""
