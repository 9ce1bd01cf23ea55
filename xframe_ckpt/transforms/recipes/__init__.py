"""Recipes: shipped rules between Hugging Face's names ("ours") and another library's ("theirs")."""
