"""The classical recommenders that Lire is compared with."""
