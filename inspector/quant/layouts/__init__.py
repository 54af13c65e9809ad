"""One module for each family of layouts."""
