"""What streams and sketched tests share: samples that are read in parts, and frozen feature maps to sum over them."""
