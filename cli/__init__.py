"""The mlcspec command."""
