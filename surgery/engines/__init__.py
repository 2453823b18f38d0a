"""What each serving engine loads, and the cache that it sets aside. No torch."""
