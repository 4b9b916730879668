"""Other quantizers beside ours, on the same float file, the same images and the same judge."""
