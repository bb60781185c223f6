"""One module for each file format. Libraries code the pixels; these keep what surrounds them."""
