"""Load any checkpoint inside a running PyTorch job, and save from it in the background."""
